"""Any method in your own loop. Nothing says how many tasks will come."""

import jax
import numpy as np
import optax
from sklearn.datasets import load_digits

import cl_jax
from cl_jax.methods import EWC, XdA

x, y = load_digits(return_X_y=True)
tasks = [x[:, np.random.default_rng(seed).permutation(64)] / 8 - 0.6 for seed in range(3)]

trainer = cl_jax.trainer([EWC(), XdA()], cl_jax.models.mlp([256]), optax.sgd(0.05), outputs=10, sgd_rate=0.05)
state = trainer.init(jax.random.key(0), x[:1])
for inputs in tasks:
    batches = [(inputs[start : start + 35], y[start : start + 35]) for start in range(0, 1400, 35)]
    state = trainer.begin_task(state, batches[0])
    for batch in batches * 10:
        state, metrics = jax.jit(trainer.step)(state, batch)
    state = trainer.end_task(state, batches)

logits = [trainer.predict(state, inputs[1400:], task) for task, inputs in enumerate(tasks)]
print("accuracy", np.mean(np.argmax(logits, axis=-1) == y[1400:]))
