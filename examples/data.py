"""scikit-learn's digits, as a config's `data` section asks for them."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict
from sklearn.datasets import load_digits

Split = tuple[np.ndarray, np.ndarray]


def load(config: ConfigDict, fold: int) -> dict[str, Split]:
    """Returns 1,197 images for train, 240 for val and 360 for test. Folds 0 to 5 move val."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    labels = np.array(config.classes, np.int32)[digits.target]
    rest, test = np.split(np.random.default_rng(0).permutation(len(images)), [1437])
    train, val = np.split(np.roll(rest, 240 * fold), [1197])
    splits = {"train": train, "val": val, "test": test}
    return {name: (images[rows], labels[rows]) for name, rows in splits.items()}


def training_batches(config: ConfigDict, split: Split, seed: list[int]) -> Iterator[Split]:
    """Yields one epoch. It depends on the seed alone, so a resumed run sees the same batches."""
    (images, labels), rng = split, np.random.default_rng(seed)
    if config.balanced:
        weights = 1 / np.bincount(labels)[labels]
        order = rng.choice(len(labels), len(labels), p=weights / weights.sum())
    else:
        order = rng.permutation(len(labels))
    steps = len(labels) // config.batch_size
    for rows in order[: steps * config.batch_size].reshape(steps, -1):
        noise = rng.standard_normal(images[rows].shape, np.float32)
        yield images[rows] + config.noise * noise, labels[rows]
