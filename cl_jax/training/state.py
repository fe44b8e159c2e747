"""The state that training threads: making it, and making room in it for more tasks."""

from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import optax

from cl_jax.core.composition import Method
from cl_jax.core.values import Learner
from cl_jax.files import stored_as
from cl_jax.ops.trees import laid_over, tree_row, tree_set_row
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network
from cl_jax.training.optimizer import Optimizer

Tree = TypeVar("Tree")


@stored_as("learner", "optimizer")
class TrainState(NamedTuple):
    learner: Learner
    optimizer: optax.OptState


def initialise(network: Network, optimizer: Optimizer, method: Method, clock: Clock) -> TrainState:
    return start_from(network, optimizer, method, network.initial(clock, 0), clock)


def start_from(network: Network, optimizer: Optimizer, method: Method, weights: Learner, clock: Clock) -> TrainState:
    plain = weights.replace(own={}, state={})
    learner = method.init(plain, network.context(Method(), plain, clock, "measure"))
    return with_new_optimizer(optimizer, method, strongly_typed(learner))


def with_new_optimizer(optimizer: Optimizer, method: Method, learner: Learner) -> TrainState:
    return TrainState(learner, strongly_typed(optimizer.init(current_head(method, learner, 0).trained())))


def room_for(tasks: int) -> int:
    """Banks double, so that a thousand tasks compile ten times."""
    return 1 << (tasks - 1).bit_length()


def grown(network: Network, optimizer: Optimizer, method: Method, state: TrainState, clock: Clock) -> TrainState:
    """With the room that the `network` has."""
    fresh = initialise(network, optimizer, method, clock)
    learner = method.make_room(state.learner, fresh.learner, network.context(method, fresh.learner, clock, "measure"))
    return strongly_typed(TrainState(learner, laid_over(fresh.optimizer, state.optimizer)))


def current_head(method: Method, learner: Learner, task: int | jax.Array) -> Learner:
    """Only the heads that a step needs, so that its cost does not grow with the number of tasks."""
    if learner.heads is None or method.uses_old_heads:
        return learner
    return learner.replace(heads=jax.tree.map(lambda stack: stack[task][None], learner.heads))


def all_heads(method: Method, learner: Learner, before: Learner, task: int | jax.Array) -> Learner:
    """Undoes `current_head`."""
    if learner.heads is None or method.uses_old_heads:
        return learner
    return learner.replace(heads=tree_set_row(before.heads, task, tree_row(learner.heads, 0)))


def strongly_typed(tree: Tree) -> Tree:
    """A weakly typed leaf would come back from the next step with another type, and recompile it."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)
