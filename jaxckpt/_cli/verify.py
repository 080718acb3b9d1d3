"""`jaxckpt verify`: checks checkpoints for damage."""

from absl import flags

from jaxckpt._cli.output import print_json, print_line, track
from jaxckpt._run.verifying import checks


def run(values: flags.FlagValues, *paths: str) -> int:
    parts = [check for path in paths for check in checks(path, trusted=values.trusted)]
    results = [(check.place.path, check.damage()) for check in track(parts, "Verifying")]
    is_intact = not any(damage for _, damage in results)
    if values.json:
        checked = [{"path": path, "ok": not damage, "damage": damage} for path, damage in results]
        print_json({"ok": is_intact, "checked": checked})
    else:
        for path, damage in results:
            print_line(f"DAMAGED  {damage}" if damage else f"ok       {path}")
    return 0 if is_intact else 1
