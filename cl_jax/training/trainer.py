"""A method as pure functions over one state, for a user's own loop."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Method
from cl_jax.errors import InputError
from cl_jax.training import loop_state as states
from cl_jax.training.loop_state import ENDED, ENDLESS, NEW, OPEN, TrainerState, by_task, clock_of, is_known
from cl_jax.training.narrowing import narrowed
from cl_jax.training.network import Network
from cl_jax.training.passes import Stream
from cl_jax.training.recipe import Recipe, Stages
from cl_jax.training.serving import serve
from cl_jax.training.state import TrainState, room_for
from cl_jax.training.step import Fitting, fitting_of, train_step


class Trainer:
    """What `trainer` returns. Its functions are pure, and change nothing but by the state that they return.

    A batch is `(inputs, targets)`, used as it is, or `(inputs, targets, weights)` with a weight of 0 for padding.
    """

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        # Bound once, too: `jax.jit(trainer.step)` finds its compiled code only if it gets the same object each time.
        for name in ("begin_task", "step", "end_task", "predict"):
            setattr(self, name, _on_any_mesh(getattr(self, name)))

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
        network = self._recipe.network(self._recipe.tasks or room_for(tasks), inputs, targets)
        return states.untrained(self._recipe, network, key)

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
        recipe, task = self._recipe, state.task + (state.phase != NEW)
        examples, used, steps = recipe.batch(batch, task), recipe.used(classes), recipe.epoch_length(steps_per_epoch)
        if is_known(task):
            problem = recipe.network_of(len(state.classes), examples).problem
            if state.phase == OPEN and recipe.plan(int(state.task), problem).after:
                raise InputError(f"task {state.task} is still open: call end_task first")
            state = states.with_room(recipe, state, int(task), examples)
        elif not recipe.tasks:
            raise InputError("begin_task may grow the state: call it outside jit and vmap, or give trainer its tasks=")
        counts = {"task": task, "step": 0, "steps_per_epoch": ENDLESS if steps is None else steps, "phase": OPEN}
        state = state._replace(**{name: jnp.int32(count) for name, count in counts.items()})
        state = state._replace(classes=jnp.asarray(state.classes).at[task].set(used))
        network = recipe.network_of(len(state.classes), examples)

        def begin(state: TrainerState, first: bool, stages: Stages) -> TrainerState:
            state = states.prepared(recipe, network, first, classes is not None, recipe.method, state)
            return states.after_stages(recipe, network, stages, state, [batch])

        state = by_task(state, lambda task: (task == 0, recipe.plan(task, network.problem).before), begin)
        return state if is_known(task) else states.spoiled(state, task >= len(state.classes))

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
        examples = recipe.batch(batch, state.task).replace(axis_name=recipe.axis_name)
        network, state = recipe.network_of(len(state.classes), examples), jax.tree.map(jnp.asarray, state)
        rate = jnp.where(state.phase == NEW, jnp.nan, 1.0) if recipe.plan(0, network.problem).before else 1.0
        # As constants, XLA would fold the settings into other arithmetic than `run` does.
        traced = jax.lax.optimization_barrier(jax.tree.map(jnp.asarray, method))

        def kind(task: int) -> tuple[Hashable, ...]:
            stage, stream = recipe.plan(task, network.problem).fit
            return fitting_of(network, recipe.optimizer, method, stage, task, recipe.keep_statistics), stream

        def step(state: TrainerState, fitting: Fitting, stream: Stream) -> tuple[TrainerState, dict[str, jax.Array]]:
            epoch, position = jnp.divmod(state.step, state.steps_per_epoch)
            total = jnp.where(state.steps_per_epoch == ENDLESS, 1, state.steps_per_epoch)
            clock = clock_of(state, *stream, epoch).at_batch(position, total)
            before, widen = narrowed(fitting, method, TrainState(state.learner, state.optimizer), clock)
            after, loss, outputs = train_step(fitting, traced, before, examples, clock, rate)
            metrics = {objective.metric_name: outputs.mean(objective.metric, examples)} if objective.metric else {}
            learner, optimizer = widen(after)
            state = state._replace(learner=learner, optimizer=optimizer, step=state.step + 1, phase=jnp.int32(OPEN))
            return state, {"loss": loss, **metrics}

        return by_task(state, kind, step)

    def end_task(self, state: TrainerState, batches: Iterable[Any]) -> TrainerState:
        """Protects the task: it takes the Fisher information, fills the buffer, or whatever else the method does.

        Args:
            state: from `step`. Under `pmap`, pass one device's copy.
            batches: the task's training data, or a sample of it. An iterator is held in memory; anything else that can
                be iterated is read once for each pass that the method makes.

        Returns:
            The state to pass to `begin_task` or `predict`.
        """
        if is_known(state.phase) and state.phase != OPEN:
            raise InputError("no task is open: call begin_task first")
        recipe, batches = self._recipe, list(batches) if isinstance(batches, Iterator) else batches
        if (first := next(iter(batches), None)) is None:
            raise InputError("end_task needs one batch of the task or more")
        network = recipe.network_of(len(state.classes), recipe.batch(first, state.task))

        def end(state: TrainerState, stages: Stages) -> TrainerState:
            return states.after_stages(recipe, network, stages, state, batches)._replace(phase=jnp.int32(ENDED))

        return by_task(state, lambda task: (recipe.plan(task, network.problem).after,), end)

    def predict(self, state: TrainerState, inputs: Any, task: Any = None) -> jax.Array:
        """The network's outputs with dropout off, also in the middle of a task.

        Args:
            state: any.
            inputs: a batch of inputs.
            task: one for the batch, or `[examples]`; None where the method and the scenario need none.

        Returns:
            Logits or values, `[examples, outputs]`. Logits that may not be predicted are hugely negative.
        """
        recipe, learned = self._recipe, int(state.task) + 1 if is_known(state.task) else len(state.classes)
        if task is not None and is_known(task) and not 0 <= np.min(task) <= np.max(task) < learned:
            raise InputError(f"the state has tasks 0 to {learned - 1}, not {task}")
        heads = learned if task is None and recipe.problem.scenario == "task" else 1  # to choose from
        return _predict(recipe.network(len(state.classes), inputs), heads, recipe.method, state, inputs, task)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _predict(network: Network, heads: int, method: Method, state: TrainerState, inputs: Any, task: Any) -> jax.Array:
    clock = clock_of(state)._replace(ended=state.phase == ENDED)
    learner = method.deploy(state.learner, network.context(method, state.learner, clock, "predict"))
    outputs, tasks, _ = serve(network, method, learner, clock, inputs, task, heads)
    return jnp.where(((tasks > state.task) | ((tasks < 0) & (task is not None)))[:, None], jnp.nan, outputs)


def _on_any_mesh(function: Callable[..., Any]) -> Callable[..., Any]:
    """Runs it with automatic axes. With the explicit ones of `jax.make_mesh`, every sum must name its sharding."""

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        leaves, structure = jax.tree.flatten((arguments, options), lambda node: isinstance(node, Iterator))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        explicit = {place: x for place, x in arrays.items() if jax.typeof(x).sharding.mesh.explicit_axes}
        if not explicit:
            return function(*arguments, **options)

        def with_arrays(arrays: dict[int, jax.Array]) -> Any:
            arguments, options = jax.tree.unflatten(structure, [arrays.get(*entry) for entry in enumerate(leaves)])
            return function(*arguments, **options)

        some: Any = next(iter(explicit.values()))
        if not all(map(is_known, arrays.values())):
            with jax.sharding.use_abstract_mesh(jax.typeof(some).sharding.mesh):
                return jax.sharding.auto_axes(with_arrays, out_sharding=jax.P())(arrays)
        mesh = some.sharding.mesh
        automatic = jax.sharding.Mesh(mesh.devices, mesh.axis_names)
        moved = jax.tree.map(lambda x: jax.device_put(x, x.sharding.update(mesh=automatic)), explicit)
        with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(automatic):
            result = with_arrays(moved)
        return jax.device_put(result, jax.NamedSharding(mesh, jax.P()))

    return call
