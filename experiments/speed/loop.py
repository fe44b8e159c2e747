"""`jax.jit(trainer.step)` with SI and Adam, beside the same step written by hand in JAX."""

import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import optax

import cl_jax
from cl_jax.methods import SI
from experiments.speed.timing import Measure, alternate

STRENGTH = 0.1
INPUTS = 784
BATCH = 64


class MLP(nn.Module):
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x = nn.relu(nn.Dense(self.width)(x))
        return nn.Dense(10)(x)


def by_hand(model: MLP, optimizer: optax.GradientTransformation, x: jax.Array) -> tuple[Callable[..., Any], Any]:
    """Return a step and its first state."""

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        params, optimizer_state, path_integral, importance, anchor = state
        inputs, labels = batch

        def data_loss(params: Any) -> jax.Array:
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, inputs), labels).mean()

        loss, data_grads = jax.value_and_grad(data_loss)(params)
        pull = jax.tree.map(lambda omega, new, old: 2 * STRENGTH * omega * (new - old), importance, params, anchor)
        updates, optimizer_state = optimizer.update(optax.tree.add(data_grads, pull), optimizer_state)
        path_integral = optax.tree.sub(path_integral, optax.tree.mul(data_grads, updates))
        return (optax.apply_updates(params, updates), optimizer_state, path_integral, importance, anchor), loss

    params = model.init(jax.random.key(0), x)
    return step, (params, optimizer.init(params), optax.tree.zeros_like(params), optax.tree.ones_like(params), params)


def stepping(step: Callable[..., Any], state: Any, batch: Any, steps: int) -> Measure:
    compiled = jax.jit(step)

    def seconds() -> float:
        nonlocal state
        started = time.perf_counter()
        for _ in range(steps):
            state, _ = compiled(state, batch)
        jax.block_until_ready(state)
        return (time.perf_counter() - started) / steps

    return seconds


def compare_own_loop(name: str, width: int, steps: int, rounds: int) -> dict[str, Any]:
    """Both sides are in their second task. A small rate keeps the gradients from vanishing."""
    x = jax.random.normal(jax.random.key(0), (BATCH, INPUTS))
    batch = (x, jax.random.randint(jax.random.key(1), (BATCH,), 0, 10))
    model = MLP(width)
    optimizer = optax.adam(1e-6)
    trainer = cl_jax.trainer(SI(strength=STRENGTH), model, optimizer)
    state = trainer.begin_task(trainer.init(jax.random.key(0), x), batch)
    state, _ = jax.jit(trainer.step)(state, batch)
    state = trainer.begin_task(trainer.end_task(state, [batch]), batch)
    ours = stepping(trainer.step, state, batch, steps)
    return alternate(rounds, ours=ours, peer=stepping(*by_hand(model, optimizer, x), batch, steps))
