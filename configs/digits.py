"""A small CNN on scikit-learn's 8x8 digits, for examples/train.py."""

import ml_collections

import jaxckpt


def get_config() -> ml_collections.ConfigDict:
    config = ml_collections.ConfigDict()
    config.seed = 0
    config.epochs = 30
    config.batch_size = 64
    config.learning_rate = 3e-3
    config.weight_decay = 1e-2
    config.channels = (32, 64)
    config.dropout = 0.3

    config.checkpoint = jaxckpt.default_config()
    config.checkpoint.path = "runs/digits"
    config.checkpoint.keep.update(last=2, best=1, metric="val_loss")
    config.checkpoint.check_finite = True
    # One field under two names, so that either flag moves the run.
    config.path = config.checkpoint.get_ref("path")
    return config
