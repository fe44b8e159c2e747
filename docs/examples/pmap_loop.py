"""EWC on all devices under `pmap`. To try two on a CPU, set `JAX_NUM_CPU_DEVICES=2`."""

import jax
import numpy as np
import optax
from flax import jax_utils
from sklearn.datasets import load_digits

import cl_jax

x, y = load_digits(return_X_y=True)
tasks = [x / 8 - 0.6, x[:, ::-1] / 8 - 0.6]


def shards(batch):
    """Give each array a first axis with one share for each device."""
    return jax.tree.map(lambda array: array.reshape(jax.local_device_count(), -1, *array.shape[1:]), batch)


trainer = cl_jax.trainer("ewc", cl_jax.models.mlp([128]), optax.adam(0.002), outputs=10, axis_name="devices")
step = jax.pmap(trainer.step, axis_name="devices")
state = trainer.init(jax.random.key(0), x[:1])
for inputs in tasks:
    batches = [(inputs[start : start + 32], y[start : start + 32]) for start in range(0, 1408, 32)]
    copies = jax_utils.replicate(trainer.begin_task(state, batches[0]))
    for batch in batches * 5:
        copies, metrics = step(copies, shards(batch))
        jax.block_until_ready(metrics)  # Simulated devices can hang if many steps are queued.
    state = trainer.end_task(jax_utils.unreplicate(copies), batches)  # All but `step` take one device's copy.

logits = [trainer.predict(state, inputs[1408:], task) for task, inputs in enumerate(tasks)]
print("accuracy", np.mean(np.argmax(logits, axis=-1) == y[1408:]))
