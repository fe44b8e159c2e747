"""EWC in an ordinary Flax and Optax loop, and IMM on two of its parameter trees. The marked lines are all it takes."""

import jax
import numpy as np
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

from cl_jax import ops, transforms  # EWC

x, y = load_digits(return_X_y=True)
tasks = [x[:, np.random.default_rng(seed).permutation(64)] / 8 - 0.6 for seed in range(2)]
model = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(10)])
params = model.init(jax.random.key(0), tasks[0])

optimizer = transforms.ewc(optax.adam(3e-3), strength=100.0)  # EWC
state = optimizer.init(params)


@jax.jit
def step(params, state, x, y):
    grads = jax.grad(lambda p: optax.softmax_cross_entropy_with_integer_labels(model.apply(p, x), y).mean())(params)
    updates, state = optimizer.update(grads, state, params)
    return optax.apply_updates(params, updates), state


solutions = []
fishers = []
for inputs in tasks:
    for _ in range(150):
        params, state = step(params, state, inputs[:1400], y[:1400])
    fisher = ops.fisher_diagonal(model.apply, params, inputs[:1400])  # EWC
    state = transforms.consolidate_ewc(state, params, fisher)  # EWC
    solutions.append(params)
    fishers.append(fisher)

for name, weights in {"mode-IMM": ops.imm_mode(solutions, fishers, alphas=[0.1, 0.9]), "accuracy": params}.items():
    print(name, np.mean([model.apply(weights, inputs[1400:]).argmax(-1) == y[1400:] for inputs in tasks]))
