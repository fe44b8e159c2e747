"""XdA as a layer and SI as an optimiser, in your own loop."""

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

from cl_jax import layers, transforms


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, task, train=False):
        return nn.Dense(10)(layers.XdA(tasks=2)(nn.Dense(256)(x), task, train))


x, y = load_digits(return_X_y=True)
tasks = [x[:, np.random.default_rng(seed).permutation(64)] / 8 - 0.6 for seed in range(2)]
variables = Net().init(jax.random.key(0), tasks[0], 0)
params = variables["params"]
contexts = variables["xda"]
optimizer = transforms.si(optax.sgd(0.2), strength=0.1, sgd_rate=0.2)
state = optimizer.init(params)


@jax.jit
def step(params, contexts, state, x, y, task):
    def loss(params):
        logits, new = Net().apply({"params": params, "xda": contexts}, x, task, True, mutable=["xda", "xda_penalty"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean() + layers.total_penalty(new), new["xda"]

    grads, contexts = jax.grad(loss, has_aux=True)(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), contexts, state


for task, inputs in enumerate(tasks):
    for _ in range(200):
        params, contexts, state = step(params, contexts, state, inputs[:1400], y[:1400], task)
    state = transforms.consolidate_si(state, params)

logits = [Net().apply({"params": params, "xda": contexts}, inputs[1400:], task) for task, inputs in enumerate(tasks)]
print("accuracy", np.mean(np.argmax(logits, axis=-1) == y[1400:]))
