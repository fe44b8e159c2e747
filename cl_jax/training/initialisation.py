"""Filling a state with its first weights, and making it larger for more tasks."""

from functools import partial

import jax

from cl_jax.core.composition import Combination
from cl_jax.core.values import Learner
from cl_jax.ops.trees import laid_over, tree_row, tree_set_row
from cl_jax.training.narrowing import with_current_head
from cl_jax.training.network import Network
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.state import StepInfo, TrainerState, strongly_typed


@partial(jax.jit, static_argnums=(0, 1))
def untrained(network: Network, optimizer: Optimizer, method: Combination, state: TrainerState) -> TrainerState:
    """Fill a blank state with the first weights, and with the first state of the method and the optimiser."""
    return _started_from(network.initial(StepInfo.of(state), 0), network, optimizer, method, state)


@partial(jax.jit, static_argnums=(0, 1))
def grown(network: Network, optimizer: Optimizer, method: Combination, state: TrainerState) -> TrainerState:
    """Enlarge a state for the network. What was learned takes each array's leading corner, and the rest is new."""
    fresh = untrained(network, optimizer, method, state._replace(task=0 * state.task))
    learner, optimizer_state = laid_over((fresh.learner, fresh.optimizer), (state.learner, state.optimizer))
    return state._replace(learner=learner, optimizer=optimizer_state)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def opened(
    network: Network, optimizer: Optimizer, is_first: bool, has_classes: bool, method: Combination, state: TrainerState
) -> TrainerState:
    """Initialise again what depends on the task that has just been opened.

    A head's initial scale depends on its classes, and a method's first state on the weights and the targets.
    """
    learner = state.learner
    if has_classes:
        fresh = network.initial(StepInfo.of(state), 0)
        if learner.heads is not None:
            learner = learner.replace(heads=tree_set_row(learner.heads, state.task, tree_row(fresh.heads, state.task)))
        elif is_first:
            learner = learner.replace(shared=learner.shared | {"head": fresh.shared["head"]})
    if is_first:
        return _started_from(learner, network, optimizer, method, state)
    return state._replace(learner=learner)


def with_new_optimizer(optimizer: Optimizer, method: Combination, state: TrainerState) -> TrainerState:
    """Return the state with a fresh optimiser for the values that a step trains."""
    trained = with_current_head(method, state.learner, 0).trained()
    return state._replace(optimizer=strongly_typed(optimizer.init(trained)))


def _started_from(
    weights: Learner, network: Network, optimizer: Optimizer, method: Combination, state: TrainerState
) -> TrainerState:
    """Return the state in which the method and the optimiser start from these weights."""
    plain = weights.replace(own={}, state={})
    ctx = network.context(Combination(), plain, StepInfo.of(state), "measure")
    learner = method.init(plain, ctx)
    return with_new_optimizer(optimizer, method, state._replace(learner=strongly_typed(learner)))
