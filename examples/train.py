"""Trains a Flax CNN on scikit-learn's digits. Stop it at any point, and run it again to resume.

python examples/train.py --config=configs/digits.py --config.checkpoint.backend=orbax
"""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
from absl import app, logging
from ml_collections import config_flags
from rich.progress import MofNCompleteColumn, Progress
from sklearn.datasets import load_digits

import jaxckpt

CONFIG = config_flags.DEFINE_config_file("config", "configs/digits.py", "The experiment.")


class CNN(nn.Module):
    channels: tuple[int, ...]
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for channels in self.channels:
            x = nn.Conv(channels, (3, 3), use_bias=False)(x)
            x = nn.relu(nn.BatchNorm(use_running_average=not training, momentum=0.9)(x))
        x = nn.max_pool(x, (2, 2), (2, 2)).reshape(len(x), -1)
        return nn.Dense(10)(nn.Dropout(self.dropout, deterministic=not training)(x))


def load_data() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Returns images and labels for train, val and test: 1,197, 240 and 360 of them."""
    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    parts = np.split(np.random.default_rng(0).permutation(len(images)), [1197, 1437])
    return {
        name: (images[rows], digits.target[rows].astype(np.int32))
        for name, rows in zip(("train", "val", "test"), parts, strict=True)
    }


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def main(argv: list[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    # A log line for each save would break up the progress bar.
    logging.set_verbosity(logging.WARNING)
    config, data = CONFIG.value, load_data()
    images, labels = data["train"]
    steps = len(images) // config.batch_size
    model = CNN(tuple(config.channels), config.dropout)
    schedule = optax.cosine_decay_schedule(config.learning_rate, config.epochs * steps)
    tx = optax.adamw(schedule, weight_decay=config.weight_decay)

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: jaxckpt.State, x: jax.Array, y: jax.Array) -> jaxckpt.State:
        state.extras["key"], dropout_key = jax.random.split(state.extras["key"])

        def loss(params):
            variables = {"params": params, **state.model_state}
            logits, model_state = model.apply(
                variables, x, training=True, rngs={"dropout": dropout_key}, mutable="batch_stats"
            )
            return cross_entropy(logits, y), model_state

        grads, state.model_state = jax.grad(loss, has_aux=True)(state.params)
        updates, state.optimizer_state = tx.update(grads, state.optimizer_state, state.params)
        state.params = optax.apply_updates(state.params, updates)
        return state

    @jax.jit
    def predict(state: jaxckpt.State, x: jax.Array) -> jax.Array:
        return model.apply({"params": state.params, **state.model_state}, x, training=False)

    init_key, key = jax.random.split(jax.random.key(config.seed))
    variables = jax.jit(model.init, static_argnums=2)(init_key, images[:1], False)
    params = variables.pop("params")

    with jaxckpt.create_checkpoint(config) as ckpt:
        ckpt.state = jaxckpt.State(params, variables, tx.init(params), 0, extras={"key": key})
        state = ckpt.restore_or_save()
        first = int(state.epoch)
        print(f"{'Resuming' if ckpt.restored else 'Starting'} {ckpt.path} at epoch {first}")

        with Progress(*Progress.get_default_columns(), MofNCompleteColumn()) as progress:
            bar = progress.add_task("Training", total=config.epochs, completed=first)
            for epoch in range(first, config.epochs):
                # The order depends on the epoch alone, so a resumed run sees the same batches.
                order = np.random.default_rng([config.seed, epoch]).permutation(len(images))
                for rows in order[: steps * config.batch_size].reshape(steps, -1):
                    state = train_step(state, images[rows], labels[rows])
                state.epoch = epoch + 1
                val_loss = cross_entropy(predict(state, data["val"][0]), data["val"][1])
                ckpt.save(state, metrics={"val_loss": val_loss}, wait=False)
                progress.update(bar, advance=1, description=f"val loss {val_loss:.4f}")

        state = ckpt.restore("best")

    print(f"Best epoch: {state.epoch}")
    for split in ("val", "test"):
        x, y = data[split]
        name, metadata = f"eval_{split}", {"epoch": state.epoch}
        with jaxckpt.PredictionWriter(
            ckpt.path, name, metadata=metadata, expected_rows=len(x)
        ) as writer:
            for start in range(0, len(x), config.batch_size):
                # The last batch wraps around to keep its size. Its repeated ids are stored once.
                ids = np.arange(start, start + config.batch_size) % len(x)
                writer.append({"logits": predict(state, x[ids]), "labels": y[ids], "ids": ids})
        metrics = jaxckpt.evaluate(jaxckpt.PredictionReader(ckpt.path, name))
        print(f"{split} accuracy {metrics['accuracy']:.2%}, calibration error {metrics['ece']:.3f}")


if __name__ == "__main__":
    app.run(main)
