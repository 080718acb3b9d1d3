"""A training script that resumes, unless it is told what to get wrong: forgetful.py RUN FAULT."""

import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxckpt

run, fault = sys.argv[1:]
rows = np.random.default_rng(0).standard_normal((101, 3), np.float32)
params, key, cursor, count = {"w": jnp.ones(3)}, jax.random.key(0), 0, 0
tx = optax.trace(0.9) if fault == "momentum" else optax.scale_by_adam()
opt_state = tx.init(params)


def state_at(step):
    extras = {"key": key, "cursor": cursor, "count": count}
    extras.pop(fault, None)
    saved = {"w": jnp.ones(3)} if fault == "stale" else params
    optimizer = None if fault in ("optimizer", "stale") else opt_state
    return jaxckpt.State(saved, optimizer_state=optimizer, step=step, extras=extras)


ckpt = jaxckpt.Checkpoint(run, every_steps=100 if fault == "rare saves" else 5)
state = ckpt.state = state_at(0)
if fault != "no restore":
    ckpt.restore_or_save()
if fault == "crash" and ckpt.restored:
    raise SystemExit("the restart broke")
if fault not in ("unused", "unused weights"):
    params = state.params
if fault not in ("unused", "optimizer", "momentum", "stale"):
    opt_state = state.optimizer_state
if fault != "unused":
    key = state.extras.get("key", key)
    cursor, count = state.extras.get("cursor", 0), state.extras.get("count", 0)

for step in range(0 if fault == "unused" else state.step, 20):
    key, noise_key = jax.random.split(key)
    noise = jax.random.normal(noise_key, (3,)) + (os.getpid() / 1e5 if fault == "unseeded" else 0)
    grads = {"w": params["w"] - rows[cursor] + noise}
    updates, opt_state = tx.update(grads, opt_state)
    lr = 0.1 / (1 + count)
    params = {"w": params["w"] - lr * updates["w"]}
    cursor += 1
    count += 1
    ckpt.maybe_save(state_at(step + 1), wait=False)
if fault == "rare saves":
    ckpt.save()
