"""The state of a user's loop, and the transitions that it takes outside a step."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.core.composition import Method
from cl_jax.core.stages import Apply, Average, Sweep
from cl_jax.core.values import Batch, Learner
from cl_jax.errors import InputError
from cl_jax.ops.trees import laid_over, tree_row, tree_set_row
from cl_jax.training import passes
from cl_jax.training.clock import Clock
from cl_jax.training.keys import seed_pool
from cl_jax.training.network import Network
from cl_jax.training.recipe import Recipe, Stages
from cl_jax.training.state import TrainState, grown, initialise, room_for, start_from, with_new_optimizer

NEW, OPEN, ENDED = range(3)
ENDLESS = 2**31 - 1  # steps in an epoch whose length is not known

_seed_pool = jax.jit(functools.partial(seed_pool, xp=jnp))
_clock_at, _at_batch = jax.jit(Clock.at), jax.jit(Clock.at_batch)
_initialise, _grown, _update, _zero_mean, _add_to_mean = (
    jax.jit(function, static_argnums=(0, 1))
    for function in (initialise, grown, passes.update, passes.zero_mean, passes.add_to_mean)
)


class TrainerState(NamedTuple):
    """All that a `Trainer` remembers. It holds only arrays, so Orbax stores it as it is.

    Attributes:
        learner: the weights, with your module's under `.shared["body"]`, and each strategy's state by name.
        optimizer: the optimiser's state.
        task: the one being learned, or the last one learned, from 0.
        step: steps taken in that task.
        steps_per_epoch: of that task.
        phase: 0 before the first task, 1 within a task, 2 after its end.
        classes: `[tasks, outputs]`: the outputs that each task uses.
        seed: from which all random numbers follow.
    """

    learner: Learner
    optimizer: optax.OptState
    task: jax.Array
    step: jax.Array
    steps_per_epoch: jax.Array
    phase: jax.Array
    classes: jax.Array
    seed: jax.Array


def clock_of(state: TrainerState, *position: Any) -> Clock:
    position = tuple(np.uint32(word) if isinstance(word, int) else word for word in position)
    return _clock_at(state.seed, state.classes, state.task, *position)


def untrained(recipe: Recipe, network: Network, key: jax.Array) -> TrainerState:
    words, classes = jax.random.key_data(key), jnp.ones((network.problem.tasks, network.problem.outputs), bool)
    seed = _seed_pool(words[-1], words[0])
    learner, optimizer = _initialise(network, recipe.optimizer, recipe.method, Clock.at(seed, classes, 0))
    task, step, steps_per_epoch, phase = map(jnp.int32, (0, 0, recipe.steps_per_epoch or ENDLESS, NEW))
    return TrainerState(learner, optimizer, task, step, steps_per_epoch, phase, classes, seed)


def with_room(recipe: Recipe, state: TrainerState, task: int, batch: Batch) -> TrainerState:
    if task < len(state.classes):
        return state
    if recipe.tasks:
        raise InputError(f"this trainer has room for {recipe.tasks} tasks: give it a larger tasks=")
    room = room_for(task + 1)
    state = state._replace(classes=laid_over(jnp.ones((room, recipe.problem.outputs), bool), state.classes))
    before = TrainState(state.learner, state.optimizer)
    learner, optimizer = _grown(
        recipe.network_of(room, batch), recipe.optimizer, recipe.method, before, clock_of(state)
    )
    return state._replace(learner=learner, optimizer=optimizer)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def prepared(
    recipe: Recipe, network: Network, first: bool, has_classes: bool, method: Method, state: TrainerState
) -> TrainerState:
    """A head's initial scale depends on its classes, and a strategy's first state on the weights and the targets."""
    learner, optimizer, clock = state.learner, state.optimizer, clock_of(state)
    if has_classes:
        fresh = network.initial(clock, 0)
        if learner.heads is not None:
            learner = learner.replace(heads=tree_set_row(learner.heads, state.task, tree_row(fresh.heads, state.task)))
        elif first:
            learner = learner.replace(shared=learner.shared | {"head": fresh.shared["head"]})
    if first:
        learner, optimizer = start_from(network, recipe.optimizer, method, learner, clock)
    elif not recipe.keep_optimizer:
        learner, optimizer = with_new_optimizer(recipe.optimizer, method, learner)
    return state._replace(learner=learner, optimizer=optimizer)


def after_stages(
    recipe: Recipe, network: Network, stages: Stages, state: TrainerState, batches: Iterable[Any]
) -> TrainerState:
    learner, method = state.learner, recipe.method

    def visits(limit: int, *position: int) -> Iterator[tuple[Clock, Batch]]:
        clock = clock_of(state, *position)
        for number, batch in enumerate(itertools.islice(batches, limit or None)):
            yield _at_batch(clock, number, 1), recipe.batch(batch, state.task)

    for stage, stream in stages:
        hook, clock = passes.hooks(stage)[0], clock_of(state, *stream)
        if isinstance(stage, Apply):
            learner = _update(network, hook, method, learner, clock)
        elif isinstance(stage, Sweep):
            for visit in visits(stage.batches, *stream):
                learner = _update(network, hook, method, learner, *visit)
        elif isinstance(stage, Average):
            count = sum(batch.weight.sum() for _, batch in visits(stage.batches))
            mean = _zero_mean(network, hook, method, learner, *next(visits(1)))
            for visit in visits(stage.batches, *stream, 0):
                mean = _add_to_mean(network, hook, method, learner, *visit, mean, count)
            learner = _update(network, passes.hooks(stage)[1], method, learner, clock, mean)
    return state._replace(learner=learner)


def by_task(state: TrainerState, kind: Callable[[int], tuple[Any, ...]], run: Callable[..., Any]) -> Any:
    """`run(state, *kind(task))`, although the task may be traced. Most methods have one kind, and none has many."""
    if is_known(state.task):
        return run(state, *kind(int(state.task)))
    each = [kind(task) for task in range(len(state.classes))]
    kinds = list(dict.fromkeys(each))
    branches = [lambda state, own=own: run(state, *own) for own in kinds]
    if len(kinds) == 1:
        return branches[0](state)
    return jax.lax.switch(jnp.array([kinds.index(own) for own in each])[state.task], branches, state)


def spoiled(state: TrainerState, misused: jax.Array) -> TrainerState:
    """Traced code cannot raise an error, but must not go on as if all were well."""
    shared = jax.tree.map(lambda weights: jnp.where(misused, jnp.nan, weights), state.learner.shared)
    return state._replace(learner=state.learner.replace(shared=shared))


def is_known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)
