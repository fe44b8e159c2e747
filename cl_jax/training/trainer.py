"""A method as pure functions over one state, for a user's own loop."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.core.objectives import blank_targets, checked_targets
from cl_jax.core.stages import Apply, Average, Fit, Stage, Sweep
from cl_jax.core.values import Batch, Layout, Learner
from cl_jax.errors import InputError
from cl_jax.ops.trees import laid_over, tree_row, tree_set_row
from cl_jax.training import passes
from cl_jax.training.clock import Clock
from cl_jax.training.keys import seed_pool
from cl_jax.training.network import Network
from cl_jax.training.passes import Stream
from cl_jax.training.recipe import Recipe
from cl_jax.training.serving import serve
from cl_jax.training.state import (
    TrainState,
    all_heads,
    current_head,
    grown,
    initialise,
    room_for,
    start_from,
    with_new_optimizer,
)
from cl_jax.training.step import fitting_of, train_step

NEW, OPEN, ENDED = range(3)
ENDLESS = 2**31 - 1  # steps in an epoch whose length is not known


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


class Trainer:
    """What `trainer` returns. Its functions are pure, and change nothing but by the state that they return.

    A batch is `(inputs, targets)`, used as it is, or `(inputs, targets, weights)` with a weight of 0 for padding.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # `jax.jit(trainer.step)` finds its compiled code only if it is given the same object each time.
        for name in ("init", "begin_task", "step", "end_task", "predict"):
            setattr(self, name, getattr(self, name))

    def init(self, key: jax.Array, inputs: Any, targets: Any = None, *, tasks: int = 1) -> TrainerState:
        """The untrained state.

        Args:
            key: `jax.random.key(seed)` gives the weights and random numbers of `run` with that seed.
            inputs: a batch of one example or more, for its shapes.
            targets: the same; only needed to restore a replay buffer of your own objective's targets.
            tasks: with this the state has the shapes that so many tasks leave, as a target for restoring.

        Returns:
            The state to pass to `begin_task`.
        """
        recipe, words = self._recipe, jax.random.key_data(key)
        classes = jnp.ones((recipe.tasks or room_for(tasks), recipe.problem.outputs), bool)
        seed, network = _seed_pool(words[-1], words[0]), self._network(classes, inputs, targets)
        learner, optimizer = _initialise(network, recipe.optimizer, recipe.method, Clock.at(seed, classes, 0))
        counts = map(jnp.int32, (0, 0, recipe.steps_per_epoch or ENDLESS, NEW))
        return TrainerState(learner, optimizer, *counts, classes, seed)  # type: ignore[call-arg, arg-type]

    def begin_task(
        self, state: TrainerState, batch: Any, *, classes: Any = None, steps_per_epoch: int | None = None
    ) -> TrainerState:
        """Moves on to the next task, and doubles the state's room if it is full.

        That changes shapes, so call it outside `jit` and `vmap` unless the trainer was given its `tasks`.

        Args:
            state: from `init` or `end_task`. Under `pmap`, pass one device's copy.
            batch: the task's first. XdA starts its thresholds from it.
            classes: the outputs that the task uses, as indices; all by default. In the `class` scenario, an output is
                never predicted before a task has brought it.
            steps_per_epoch: for this task, in place of the trainer's.

        Returns:
            The state to pass to `step`.
        """
        recipe, examples, used = self._recipe, self._batch(batch), self._used(classes)
        steps = recipe.epoch_length(steps_per_epoch) or ENDLESS
        task = state.task + (state.phase != NEW)
        if _known(task):
            if state.phase == OPEN and self._plan(state, examples, int(state.task))[2]:
                raise InputError(f"task {state.task} is still open: call end_task first")
            state = self._with_room(state, int(task), examples)
        elif not recipe.tasks:
            raise InputError("begin_task may grow the state: call it outside jit and vmap, or give trainer its tasks=")
        state = state._replace(task=task, step=jnp.int32(0), steps_per_epoch=jnp.int32(steps), phase=jnp.int32(OPEN))
        state = state._replace(classes=jnp.asarray(state.classes).at[task].set(used))

        def begin(state: TrainerState, first: bool, stages: Sequence[tuple[Stage, Stream]]) -> TrainerState:
            network = self._network(state.classes, examples.inputs, examples.labels, len(examples.weight))
            state = _prepared(network, recipe, first, classes is not None, recipe.method, state)
            return self._run(stages, state, [examples])

        state = _by_task(state, lambda task: (task == 0, self._plan(state, examples, task)[0]), begin)
        return state if _known(task) else _spoiled(state, task >= len(state.classes))

    def step(self, state: TrainerState, batch: Any) -> tuple[TrainerState, dict[str, jax.Array]]:
        """One optimiser step. It works under `jit`, `vmap`, `lax.scan`, and `pmap` with the trainer's `axis_name`.

        Args:
            state: from `begin_task` or `step`. If `begin_task` was needed and left out, the weights become NaN.
            batch: under `pmap`, this device's share.

        Returns:
            The next state, and the batch's means before the step: the objective's `"loss"`, and its `"accuracy"`,
                `"error"` or own metric.
        """
        recipe, method, objective = self._recipe, self._recipe.method, self._recipe.problem.objective
        examples = self._batch(batch).replace(task=state.task, axis_name=recipe.axis_name)
        devices = jax.lax.axis_size(recipe.axis_name) if recipe.axis_name else 1
        network = self._network(state.classes, examples.inputs, examples.labels, devices * len(examples.weight))

        def kind(task: int) -> tuple[Hashable, ...]:
            stage, stream = self._plan(state, examples, task)[1]
            return fitting_of(network, recipe.optimizer, method, stage, task, recipe.keep_statistics), stream

        def step(state: TrainerState, fitting: Any, stream: Stream) -> tuple[TrainerState, dict[str, jax.Array]]:
            epoch, position = jnp.divmod(state.step, state.steps_per_epoch)
            total = jnp.where(state.steps_per_epoch == ENDLESS, 1, state.steps_per_epoch)
            clock = _clock(state, *stream, epoch).at_batch(position, total)
            before = TrainState(current_head(method, state.learner, state.task), state.optimizer)
            (learner, optimizer), loss, outputs = train_step(fitting, traced, before, examples, clock, rate)
            metrics = {objective.metric_name: outputs.mean(objective.metric, examples)} if objective.metric else {}
            learner = all_heads(method, learner, state.learner, state.task)
            state = state._replace(learner=learner, optimizer=optimizer, step=state.step + 1, phase=jnp.int32(OPEN))
            return state, {"loss": loss, **metrics}

        rate = jnp.where(state.phase == NEW, jnp.nan, 1.0) if self._plan(state, examples, 0)[0] else 1.0
        # As constants, XLA would fold the settings into other arithmetic than `run` does.
        state, traced = (
            jax.tree.map(jnp.asarray, state),
            jax.lax.optimization_barrier(jax.tree.map(jnp.asarray, method)),
        )
        return _by_task(state, kind, step)

    def end_task(self, state: TrainerState, batches: Iterable[Any]) -> TrainerState:
        """Protects the task: it takes the Fisher information, fills the buffer, or whatever else the method does.

        Args:
            state: from `step`. Under `pmap`, pass one device's copy.
            batches: the task's training data, or a sample of it. An iterator is held in memory; anything else that can
                be iterated is read once for each pass that the method makes.

        Returns:
            The state to pass to `begin_task` or `predict`.
        """
        if _known(state.phase) and state.phase != OPEN:
            raise InputError("no task is open: call begin_task first")
        examples = _Converted(self._batch, list(batches) if isinstance(batches, Iterator) else batches)
        if (first := next(iter(examples), None)) is None:
            raise InputError("end_task needs one batch of the task or more")

        def end(state: TrainerState, stages: Sequence[tuple[Stage, Stream]]) -> TrainerState:
            return self._run(stages, state, examples)._replace(phase=jnp.int32(ENDED))

        return _by_task(state, lambda task: (self._plan(state, first, task)[2],), end)

    def predict(self, state: TrainerState, inputs: Any, task: Any = None) -> jax.Array:
        """The network's outputs with dropout off, also in the middle of a task.

        Args:
            state: any.
            inputs: a batch of inputs.
            task: one for the batch, or `[examples]`; None where the method and the scenario need none.

        Returns:
            Logits or values, `[examples, outputs]`. Logits that may not be predicted are hugely negative.
        """
        learned = int(state.task) + 1 if _known(state.task) else len(state.classes)
        if task is not None and _known(task) and not np.all((np.asarray(task) >= 0) & (np.asarray(task) < learned)):
            raise InputError(f"the state has tasks 0 to {learned - 1}, not {task}")
        inputs = jax.tree.map(jnp.asarray, inputs)
        heads = learned if task is None and self._recipe.problem.scenario == "task" else 1  # to choose from
        return _predict(self._network(state.classes, inputs), heads, self._recipe.method, state, inputs, task)

    def _batch(self, batch: Any) -> Batch:
        problem = self._recipe.problem
        if problem.objective.inputs:
            batch = problem.objective.inputs(batch), batch
        if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
            raise InputError(f"a batch is (inputs, targets), not {type(batch).__name__}; or give Objective its inputs=")
        inputs = jax.tree.map(jnp.asarray, batch[0])
        count = len(jax.tree.leaves(inputs)[0])
        weights = jnp.asarray(batch[2], jnp.float32).reshape(count) if batch[2:] else jnp.ones(count)
        return Batch(inputs, checked_targets(problem.objective, problem.outputs, batch[1], count), None, weights)  # type: ignore[arg-type]

    def _used(self, classes: Any) -> jax.Array:
        outputs = self._recipe.problem.outputs
        indices = jnp.arange(outputs) if classes is None else jnp.asarray([*classes])
        if indices.dtype.kind not in "iu" or (_known(indices) and not 0 <= indices.min() <= indices.max() < outputs):
            raise InputError(f"classes must be whole numbers from 0 to {outputs - 1}, not {classes}")
        return jnp.zeros(outputs, bool).at[indices].set(True)

    def _network(self, classes: jax.Array, inputs: Any, targets: Any = None, batch_size: int = 1) -> Network:
        problem = self._recipe.problem
        inputs, targets = jax.eval_shape(lambda *batch: batch, inputs, targets)
        layout = Layout.of(inputs, blank_targets(problem.objective, problem.outputs) or targets)
        return self._recipe.network(len(classes), layout, batch_size)

    def _plan(self, state: TrainerState, batch: Batch, task: int) -> tuple[Any, tuple[Fit, Stream], Any]:
        network = self._network(state.classes, batch.inputs, batch.labels, len(batch.weight))
        return self._recipe.plan(task, network.problem)

    def _with_room(self, state: TrainerState, task: int, batch: Batch) -> TrainerState:
        recipe = self._recipe
        if task < len(state.classes):
            return state
        if recipe.tasks:
            raise InputError(f"this trainer has room for {recipe.tasks} tasks: give it a larger tasks=")
        classes = laid_over(jnp.ones((room_for(task + 1), recipe.problem.outputs), bool), state.classes)
        state, network = state._replace(classes=classes), self._network(classes, batch.inputs, batch.labels)
        learner, optimizer = _grown(network, recipe.optimizer, recipe.method, TrainState(*state[:2]), _clock(state))
        return state._replace(learner=learner, optimizer=optimizer)

    def _run(
        self, stages: Sequence[tuple[Stage, Stream]], state: TrainerState, batches: Iterable[Batch]
    ) -> TrainerState:
        first, learner, method = next(iter(batches)), state.learner, self._recipe.method
        network = self._network(state.classes, first.inputs, first.labels, len(first.weight))

        def visits(limit: int, *position: int) -> Iterator[tuple[Clock, Batch]]:
            clock = _clock(state, *position)
            for number, batch in enumerate(itertools.islice(batches, limit or None)):
                yield _at_batch(clock, number, 1), batch.replace(task=state.task)

        for stage, stream in stages:
            hook, clock = passes.hooks(stage)[0], _clock(state, *stream)
            if isinstance(stage, Apply):
                learner = _update(network, hook, method, learner, clock)
            elif isinstance(stage, Sweep):
                for visit in visits(0, *stream):
                    learner = _update(network, hook, method, learner, *visit)
            elif isinstance(stage, Average):
                count = sum(batch.weight.sum() for batch in itertools.islice(batches, stage.batches or None))
                mean = _zero_mean(network, hook, method, learner, clock, first.replace(task=state.task))
                for visit in visits(stage.batches, *stream, 0):
                    mean = _add_to_mean(network, hook, method, learner, *visit, mean, count)
                learner = _update(network, passes.hooks(stage)[1], method, learner, clock, mean)
        return state._replace(learner=learner)


@dataclasses.dataclass(frozen=True)
class _Converted:
    convert: Callable[[Any], Batch]
    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Batch]:
        return map(self.convert, self.batches)


def _known(value: Any) -> bool:
    return not isinstance(value, jax.core.Tracer)


def _by_task(state: TrainerState, kind: Callable[[int], tuple[Any, ...]], run: Callable[..., Any]) -> Any:
    """`run(state, *kind(task))`, although the task may be traced. Most methods have one kind, and none has many."""
    if _known(state.task):
        return run(state, *kind(int(state.task)))
    each = [kind(task) for task in range(len(state.classes))]
    kinds = list(dict.fromkeys(each))
    branches = [lambda state, own=own: run(state, *own) for own in kinds]
    if len(kinds) == 1:
        return branches[0](state)
    return jax.lax.switch(jnp.array([kinds.index(own) for own in each])[state.task], branches, state)


def _spoiled(state: TrainerState, misused: jax.Array) -> TrainerState:
    """Traced code cannot raise an error, but must not go on as if all were well."""
    shared = jax.tree.map(lambda weights: jnp.where(misused, jnp.nan, weights), state.learner.shared)
    return state._replace(learner=state.learner.replace(shared=shared))


def _clock(state: TrainerState, *position: Any) -> Clock:
    position = tuple(np.uint32(word) if isinstance(word, int) else word for word in position)
    return _clock_at(state.seed, state.classes, state.task, *position)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _prepared(
    network: Network, recipe: Recipe, first: bool, has_classes: bool, method: Any, state: TrainerState
) -> TrainerState:
    """A head's initial scale depends on its classes, and a strategy's first state on the weights and the targets."""
    learner, optimizer, clock = state.learner, state.optimizer, _clock(state)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(network: Network, heads: int, method: Any, state: TrainerState, inputs: Any, task: Any) -> jax.Array:
    clock = _clock(state)._replace(ended=state.phase == ENDED)
    learner = method.deploy(state.learner, network.context(method, state.learner, clock, "predict"))
    outputs, tasks = serve(network, method, learner, clock, inputs, task, heads)
    return jnp.where(((tasks > state.task) | ((tasks < 0) & (task is not None)))[:, None], jnp.nan, outputs)


_seed_pool = jax.jit(functools.partial(seed_pool, xp=jnp))
_clock_at, _at_batch = jax.jit(Clock.at), jax.jit(Clock.at_batch)
_initialise, _grown, _update, _zero_mean, _add_to_mean = (
    jax.jit(function, static_argnums=(0, 1))
    for function in (initialise, grown, passes.update, passes.zero_mean, passes.add_to_mean)
)
