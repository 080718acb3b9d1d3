"""`jaxckpt export --mapping`: writes a run's weights as a Hugging Face folder."""

from typing import Any

from absl import flags

from jaxckpt._cli import reading
from jaxckpt._cli.output import UsageError, busy_bar, print_json, print_line
from jaxckpt._formats.source import Source
from jaxckpt._storage.location import Location
from jaxckpt._tree.fit import Fitting
from jaxckpt._tree.selection import Selection
from jaxckpt.convert import Conversion, weights_of_fields

FLAGS = ("mapping", "source", "lora", "max_shard_bytes")

_WEIGHTS = Selection(frozenset({"params", "model_state"}))


def run(values: flags.FlagValues, source_path: str, target: Location) -> int:
    options = _options(values)
    conversion = Conversion.load(values.mapping)

    def read(source: Source) -> Any:
        root = _WEIGHTS.part_of(source.root) if source.is_state else source.root
        tree = source.fetch(root, Fitting(), "host")()
        if not source.is_state:
            return weights_of_fields(conversion, *(tree if type(tree) is tuple else (tree, None)))
        return weights_of_fields(conversion, tree.get("params"), tree.get("model_state"))

    with busy_bar("Reading"):
        weights = reading.with_chosen_source(source_path, values, read)
    with busy_bar("Writing"):
        conversion.save_pretrained(target.path, weights, **options)
    is_adapter = values.lora == "adapter"
    if values.json:
        print_json({"path": target.path, "format": "peft" if is_adapter else "huggingface"})
    else:
        print_line(
            f"Wrote {'a PEFT adapter' if is_adapter else 'a Hugging Face model'} to {target}."
        )
    return 0


def _options(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the keyword arguments of `save_pretrained`."""
    if not values.mapping:
        given = next(name for name in FLAGS if values[name].present)
        raise UsageError(f"--{given} needs --mapping=FILE, the mapping of the conversion.")
    for name in ("format", "fields", "cast", "name"):
        if values[name].present:
            raise UsageError(f"--mapping decides what is written, so --{name} would do nothing.")
    return {name: values[name].value for name in FLAGS[1:] if values[name].present}
