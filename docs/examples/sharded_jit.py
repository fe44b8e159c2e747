"""EWC on all devices under `jit`, with each batch sharded. To try two on a CPU, set `JAX_NUM_CPU_DEVICES=2`."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import cl_jax

x, y = load_digits(return_X_y=True)
tasks = [x / 8 - 0.6, x[:, ::-1] / 8 - 0.6]
mesh = jax.make_mesh((jax.device_count(),), ("examples",))
by_example = jax.NamedSharding(mesh, jax.P("examples"))

trainer = cl_jax.trainer("ewc", cl_jax.models.mlp([128]), optax.adam(0.002), outputs=10)
step = jax.jit(trainer.step)
state = trainer.init(jax.random.key(0), x[:1])
for inputs in tasks:
    batches = [(inputs[start : start + 32], y[start : start + 32]) for start in range(0, 1408, 32)]
    batches = jax.device_put(batches, by_example)
    state = trainer.begin_task(state, batches[0])
    for batch in batches * 5:
        state, metrics = step(state, batch)
        jax.block_until_ready(metrics)  # Simulated devices can hang if many steps are queued.
    state = trainer.end_task(state, batches)

logits = [trainer.predict(state, inputs[1408:], task) for task, inputs in enumerate(tasks)]
print("accuracy", np.mean(np.argmax(logits, axis=-1) == y[1408:]))
