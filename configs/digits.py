"""A small CNN from scratch on scikit-learn's 8x8 digits, for examples/train.py."""

import ml_collections

import jaxckpt


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.seed = 0
    config.fold = 0
    config.epochs = 30
    config.loss_limit = 100.0
    # `classes` has the label of each digit, and `noise` is added to training images only.
    config.data = dict(batch_size=64, classes=tuple(range(10)), noise=0.05, balanced=False)
    config.model = dict(name="cnn", params=dict(channels=(32, 64), dropout=0.3))
    config.loss = dict(name="softmax_cross_entropy_with_integer_labels")
    config.optimizer = dict(name="adamw", params=dict(weight_decay=1e-2))
    config.schedule = dict(name="cosine", params=dict(peak=3e-3))

    config.checkpoint = jaxckpt.default_config()
    config.checkpoint.path = "runs/digits"
    config.checkpoint.keep.update(last=2, best=1, metric="val_loss")
    config.checkpoint.every_seconds = 600.0
    config.checkpoint.signals = ("SIGUSR1",)
    config.checkpoint.check_finite = True
    # One field under two names, so that either flag moves the run.
    config.path = config.checkpoint.get_ref("path")
    return config
