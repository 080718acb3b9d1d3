"""`jaxckpt export` to a Parquet or CSV file: copies a table of predictions."""

from absl import flags

from jaxckpt._cli.output import UsageError, busy_bar, print_json, print_line
from jaxckpt._cli.reading import parse_step
from jaxckpt._errors import NotFoundError, count, some
from jaxckpt._run.opening import existing
from jaxckpt._run.run import Run
from jaxckpt._storage.location import Location
from jaxckpt.evaluation import PredictionReader, export_predictions, list_predictions

FORMATS = ("parquet", "csv")


def run(values: flags.FlagValues, path: str, target: Location, form: str) -> int:
    if values.cast:
        raise UsageError(f"--cast applies to weights, but {target.name} is a table of predictions.")
    name = _only_name(path, form) if values.name is None else values.name
    reader = PredictionReader(path, name, step=_step(values, path, name), trusted=values.trusted)
    with busy_bar("Writing"):
        export_predictions(reader, target, form, values.fields or None)
    if values.json:
        facts = {"name": name, "step": reader.step, "rows": len(reader)}
        print_json({"path": target.path, "format": form, **facts})
    else:
        at = "" if reader.step is None else f" at step {reader.step}"
        print_line(f"Wrote {count(len(reader), 'row')} of {name}{at} to {target} as {form}.")
    return 0


def _only_name(path: str, form: str) -> str:
    names = list(dict.fromkeys(info.name for info in list_predictions(path)))
    if not names:
        raise NotFoundError(
            f"A {form} file is an export of predictions, and {path} has no table of them. For a "
            "pickle of predictions, pass --name. For weights, export to a .safetensors file."
        )
    if len(names) > 1:
        raise UsageError(f"{path} has the predictions {some(names, 20)}. Choose with --name.")
    return names[0]


def _step(values: flags.FlagValues, path: str, name: str) -> int | None:
    """Returns the step of the table that `--step` selects, or None for the reader's default."""
    which = None if values.step is None else parse_step(values.step, "--step")
    if which == "latest":
        steps = [info.step for info in list_predictions(path, name) if info.step is not None]
        return max(steps, default=None)
    if isinstance(which, str):
        return Run(existing(path), trusted=values.trusted).chosen(which).number()
    return which
