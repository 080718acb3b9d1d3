"""Checks every stored byte. Exits with 1 on damage, naming the file."""

from absl import flags

from jaxckpt._cli.output import print_json, say, track
from jaxckpt._run.verifying import checks

USAGE = "verify PATH..."


def define_flags(values: flags.FlagValues) -> None:
    pass


def run(values: flags.FlagValues, *paths: str) -> int:
    parts = [check for path in paths for check in checks(path, trusted=values.trusted)]
    results = [(check.place.path, check.damage()) for check in track(parts, "Verifying")]
    sound = not any(damage for _, damage in results)
    if values.json:
        checked = [{"path": path, "ok": not damage, "damage": damage} for path, damage in results]
        print_json({"ok": sound, "checked": checked})
    else:
        for path, damage in results:
            say(f"DAMAGED  {damage}" if damage else f"ok       {path}")
    return 0 if sound else 1
