"""Fine-tunes the run of digits.py with a new head, to tell 3, 5 and 8 from the other digits.

For a cross-validation, put `{fold}` in both paths, and run it with each `--config.fold`.
"""

import runpy
from pathlib import Path

import ml_collections


def get_config() -> ml_collections.ConfigDict:
    config = runpy.run_path(str(Path(__file__).with_name("digits.py")))["get_config"]()
    config.path = "runs/curly_{fold}"
    config.epochs = 20
    config.data.update(classes=tuple(int(digit in (3, 5, 8)) for digit in range(10)), balanced=True)
    config.pretrained = dict(path="runs/digits", options=dict(skip="head"))
    config.unfreeze = dict(initial=1, first_epoch=2, every=2, per_step=2)
    config.ema = dict(decay=0.98, ramp=20.0)
    config.schedule = dict(
        name="plateau", params=dict(rate=3e-3, factor=0.5, patience=1, threshold=0.1)
    )
    return config
