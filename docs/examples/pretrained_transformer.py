"""A pretrained transformer learns two more tasks under `pmap`, and keeps its first skill. A killed run resumes."""

from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import jax_utils, nnx
from sklearn.datasets import load_digits

import cl_jax
from cl_jax.methods import EWC, XdA

EPOCHS = 12
digits = load_digits()
upright = digits.images.astype("float32") / 8 - 0.6  # Each row of pixels is one step of a sequence.
tasks = [upright, upright[:, ::-1], upright.transpose(0, 2, 1)]


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Linear(8, 64, rngs=rngs)
        self.positions = nnx.Param(rngs.normal((8, 64)))
        self.attention = nnx.MultiHeadAttention(4, 64, decode=False, rngs=rngs)
        self.up = nnx.Linear(64, 256, rngs=rngs)
        self.down = nnx.Linear(256, 64, rngs=rngs)

    def __call__(self, rows):
        h = self.embed(rows) + self.positions[: rows.shape[1]]
        h += self.attention(jax.nn.standardize(h))
        h += self.down(cl_jax.activation(self.up(jax.nn.standardize(h)), jax.nn.gelu))  # XdA stands here.
        return jax.nn.standardize(h).mean(axis=1)


def batches_of(task):
    return [(tasks[task][start : start + 32], digits.target[start : start + 32]) for start in range(0, 1408, 32)]


def pretrained():
    """Stand in for a model that you would load."""
    trainer = cl_jax.trainer("sgd", Transformer(nnx.Rngs(0)), optax.adam(0.002), outputs=10)
    state = trainer.begin_task(trainer.init(jax.random.key(0), upright[:1]), batches_of(0)[0])
    for batch in batches_of(0) * EPOCHS:
        state, _ = jax.jit(trainer.step)(state, batch)
    return trainer.module(state, upright[:1]).body


def shards(batch):
    return jax.tree.map(lambda array: array.reshape(jax.local_device_count(), -1, *array.shape[1:]), batch)


method = [EWC(strength=1000), XdA()]
trainer = cl_jax.trainer(method, pretrained(), optax.adam(0.002), outputs=10, tasks=3, axis_name="devices")
step = jax.pmap(trainer.step, axis_name="devices")
state = trainer.init(jax.random.key(0), upright[:1])

options = ocp.CheckpointManagerOptions(max_to_keep=2)
with ocp.CheckpointManager(Path("checkpoints").absolute(), options=options) as checkpoints:
    epochs_done = checkpoints.latest_step() or 0
    if epochs_done:
        state = checkpoints.restore(epochs_done, args=ocp.args.StandardRestore(state))
    else:
        state = trainer.protect(state, batches_of(0))  # What the weights know is now task 0.

    for number in range(epochs_done, 2 * EPOCHS):
        task, epoch = divmod(EPOCHS + number, EPOCHS)
        batches = batches_of(task)
        if epoch == 0:
            state = trainer.begin_task(state, batches[0])
        copies = jax_utils.replicate(state)
        for batch in batches:
            copies, metrics = step(copies, shards(batch))
            jax.block_until_ready(metrics)  # Simulated devices can hang if many steps are queued.
        state = jax_utils.unreplicate(copies)
        if epoch == EPOCHS - 1:
            state = trainer.end_task(state, batches)
        checkpoints.save(number + 1, args=ocp.args.StandardSave(state))
        print(f"task {task}, epoch {epoch + 1}: loss {metrics['loss'][0]:.6f}", flush=True)

for task in (2, 1, 0):
    logits = trainer.predict(state, tasks[task][1408:], task)
    print(f"accuracy on task {task}:", np.mean(logits.argmax(axis=1) == digits.target[1408:]))
