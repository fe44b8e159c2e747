"""Giving pretrained weights a head, so that what they know can be measured and protected like a task."""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.composition import Combination
from cl_jax.core.values import Batch, Outputs
from cl_jax.ops.trees import Params, tree_row, tree_set_row
from cl_jax.training.network import Network
from cl_jax.training.state import StepInfo, TrainerState

HEAD_BATCHES = 64  # The features of so many batches are held in memory.
HEAD_STEPS = 400
HEAD_DECAY = 0.01  # A head that is certain of every example would leave the body no Fisher information.


def with_fitted_head(
    networks: Sequence[Network], method: Combination, state: TrainerState, batches: Sequence[Batch]
) -> TrainerState:
    """Fit the first task's head on the features of the `batches`, each of which has its network. The body stays."""
    learner = state.learner
    features = [_features(network, method, state, batch) for network, batch in zip(networks, batches, strict=True)]
    # With this rate, a step moves a logit about as far whatever the features' number and size.
    rate = 0.5 / jnp.sqrt(jnp.mean(jnp.sum(features[0] ** 2, axis=-1))).clip(1e-6)
    head = learner.shared["head"] if learner.heads is None else tree_row(learner.heads, 0)
    head = optax.tree.zeros_like(head)
    moments = optax.scale_by_adam().init(head)
    for step in range(HEAD_STEPS):
        place = step % len(batches)
        examples = (features[place], batches[place], state.classes[0])
        head, moments = _head_step(networks[place], head, moments, rate * (1 - step / HEAD_STEPS), *examples)
    if learner.heads is None:
        return state._replace(learner=learner.replace(shared=learner.shared | {"head": head}))
    return state._replace(learner=learner.replace(heads=tree_set_row(learner.heads, 0, head)))


@partial(jax.jit, static_argnums=0)
def _features(network: Network, method: Combination, state: TrainerState, batch: Batch) -> jax.Array:
    return network.context(method, state.learner, StepInfo.of(state), "measure").forward(batch).features


@partial(jax.jit, static_argnums=0)
def _head_step(
    network: Network,
    head: Params,
    moments: optax.OptState,
    rate: jax.Array,
    features: jax.Array,
    batch: Batch,
    allowed: jax.Array,
) -> tuple[Params, optax.OptState]:
    def loss(head: Params) -> jax.Array:
        outputs = Outputs(network.head_outputs(head, features, allowed, "train"), features, batch.task, [], [], None)
        decay = HEAD_DECAY * jnp.mean(features**2) * optax.tree.norm(head, squared=True) / 2
        return outputs.mean(network.problem.objective.loss, batch) + decay

    directions, moments = optax.scale_by_adam().update(jax.grad(loss)(head), moments)
    return optax.tree.add_scale(head, -rate, directions), moments
