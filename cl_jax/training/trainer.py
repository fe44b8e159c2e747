"""The trainer: a method as pure functions over one state. Your own loop and `run` both call these."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from cl_jax import ops
from cl_jax.config.schema import Config, TrainConfig
from cl_jax.core.composition import Combination
from cl_jax.core.model import Model
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Apply, Average, Fit, Sweep
from cl_jax.core.values import Batch, Context, Learner, Problem
from cl_jax.errors import InputError
from cl_jax.ops.trees import Scalar, laid_over
from cl_jax.training import initialisation, predicting
from cl_jax.training.arguments import as_batch, as_sequences, output_mask, repeatable, with_automatic_axes
from cl_jax.training.narrowing import narrowed
from cl_jax.training.network import Network, make_network, with_shapes
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import AroundMain, TaskStage, around_main, as_task_stages, plan_stages
from cl_jax.training.predicting import trained_module
from cl_jax.training.protecting import HEAD_BATCHES, with_fitted_head
from cl_jax.training.side_stages import SideStageLoop
from cl_jax.training.state import (
    ENDED,
    ENDLESS,
    NEW,
    OPEN,
    StepInfo,
    TrainerState,
    blank_state,
    capacity_for,
    is_known,
    strongly_typed,
)
from cl_jax.training.step import batch_metrics, forward_all, train_step

StepFunction = Callable[[TrainerState, Any], tuple[TrainerState, Any]]


class Trainer(struct.PyTreeNode):
    """A method as pure functions, which change nothing but by the state that they return. `trainer` makes one.

    A loop needs five of them: `init`, `begin_task`, `step`, `end_task` and `predict`. Your steps are the method's main
    stage of training, and `begin_task` and `end_task` run any other. A loop that wants to run every stage itself, as
    `run` does, calls `open_task`, `stages`, `begin_stage`, `step` and `end_stage`, and `seek` when it resumes.

    A batch is `(inputs, targets)`, or `(inputs, targets, weights)` with a weight of 0 for padding. Where it mixes
    tasks, as `joint` needs, it is a `Batch` with each example's task.

    Examples:
        >>> import cl_jax, jax, numpy as np, optax
        >>> x = np.eye(4, dtype="float32")
        >>> tasks = [(x, np.array([0, 0, 1, 1])), (x, np.array([0, 1, 0, 1]))]
        >>> trainer = cl_jax.trainer("si", cl_jax.models.mlp([16]), optax.sgd(0.5), outputs=2, tasks=2)
        >>> state = trainer.init(jax.random.key(0), x)
        >>> for batch in tasks:
        ...     state = trainer.begin_task(state, batch)
        ...     for _ in range(30):
        ...         state, metrics = jax.jit(trainer.step)(state, batch)
        ...     state = trainer.end_task(state, [batch])
        >>> [trainer.predict(state, x, task).argmax(axis=1).tolist() for task in (0, 1)]
        [[0, 0, 1, 1], [0, 1, 0, 1]]
    """

    method: Combination
    model: Model = struct.field(pytree_node=False)
    optimizer: Optimizer = struct.field(pytree_node=False)
    problem: Problem = struct.field(pytree_node=False)  # It may lack the shapes, which each batch then tells.
    config: TrainConfig = struct.field(pytree_node=False, default=TrainConfig())
    tasks: int = struct.field(pytree_node=False, default=0)  # With 0, the capacity grows as tasks begin.
    epochs: int = struct.field(pytree_node=False, default=0)
    steps_per_epoch: int | None = struct.field(pytree_node=False, default=None)
    axis_name: str | None = struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        # `jax.jit(trainer.step)` finds its compiled code only if it gets the same object each time.
        for name in ("protect", "begin_task", "step", "end_task", "predict"):
            vars(self)[name] = with_automatic_axes(getattr(self, name))

    def init(
        self, key: jax.Array, inputs: Any = None, targets: Any = None, *, tasks: int = 1, classes: Any = None
    ) -> TrainerState:
        """Return the untrained state.

        Args:
            key: `jax.random.key(seed)` gives the weights and the random numbers of `run` with that seed.
            inputs: a batch of one example or more, for its shapes.
            targets: the same for the targets. Only restoring a replay buffer of your own objective needs them.
            tasks: the state gets the shapes that so many tasks leave, which makes it a target for restoring.
            classes: `[tasks, outputs]`, true at the outputs that each task will use, if you know them in advance.

        Returns:
            The state to pass to `begin_task`.
        """
        if classes is None:
            classes = self._all_outputs(self.tasks or capacity_for(tasks))
        state = blank_state(key, classes)._replace(steps_per_epoch=jnp.int32(self.steps_per_epoch or ENDLESS))
        if self.problem.objective == LANGUAGE:
            targets = jax.tree.map(as_sequences, targets)
        network = self.network(len(classes), inputs, targets)
        return initialisation.untrained(network, self.optimizer, self.method, state)

    def protect(self, state: TrainerState, batches: Iterable[Any], *, classes: Any = None) -> TrainerState:
        """Make what pretrained weights already know count as a finished task, which is then task 0.

        No weight of the model changes. If the trainer has heads, that task's is fitted on the batches first.

        Args:
            state: from `init`. Call this outside `jit`.
            batches: examples of what the weights know, as for `end_task`.
            classes: the outputs that those use, as in `begin_task`.

        Returns:
            The state to pass to `begin_task` or `predict`.
        """
        if not is_known(state.phase) or state.phase != NEW:
            raise InputError("protect takes the state that init returns, outside jit and before any task")
        batches = repeatable(batches)
        first = next(iter(batches), None)
        if first is None:
            raise InputError("protect needs one batch or more")
        network = self._network_for(len(state.classes), first)
        plan = self.method.plan_protection(network.problem)
        loop = SideStageLoop(self, self.open_task(state, first, classes=classes), batches, ())
        loop.run_stages(as_task_stages(plan.before, network))
        protected = loop.state
        if self.problem.outputs:
            given = list(itertools.islice(batches, HEAD_BATCHES))
            networks = [self._network_for(len(state.classes), batch) for batch in given]
            examples = [as_batch(batch, protected.task, self.problem) for batch in given]
            protected = with_fitted_head(networks, self.method, protected, examples)
        loop = SideStageLoop(self, protected, batches, ())
        loop.run_stages(as_task_stages(plan.after, network))
        return loop.state._replace(step=state.step, steps_per_epoch=state.steps_per_epoch, phase=jnp.int32(ENDED))

    def begin_task(
        self,
        state: TrainerState,
        batch: Any,
        *,
        classes: Any = None,
        steps_per_epoch: int | None = None,
        train: Iterable[Any] | None = None,
        valid: Iterable[Any] | None = None,
    ) -> TrainerState:
        """Move on to the next task, and run the stages that come before your steps.

        A full state doubles its capacity. That changes shapes, so call this outside `jit` and `vmap` unless the trainer
        was given its `tasks`.

        Args:
            state: from `init` or `end_task`. Under `pmap`, pass one device's copy.
            batch: the task's first. XdA starts its thresholds from it.
            classes: the outputs that the task uses, as indices. By default it uses all. In the `class` scenario, an
                output is never predicted before a task has brought it.
            steps_per_epoch: for this task, in place of the trainer's.
            train: all the task's batches, for `lwf`'s warm-up and `pathnet`'s tournaments.
            valid: its validation batches, on which `pathnet` judges its paths.

        Returns:
            The state to pass to `step`.
        """
        if is_known(state.task) and state.phase == OPEN and self._around_main(state, int(state.task), batch).after:
            raise InputError(f"task {state.task} is still open: call end_task first")
        steps = self.steps_per_epoch if steps_per_epoch is None else steps_per_epoch
        if isinstance(steps, int) and steps < 1:
            raise InputError(f"steps_per_epoch must be 1 or more, not {steps}")
        for part in self.method.parts:
            if part.uses_progress and steps is None:
                raise InputError(f"{part.name} anneals within each epoch: give trainer or begin_task steps_per_epoch=")
        state = self.open_task(state, batch, classes=classes)
        train = repeatable(train)
        valid = repeatable(valid)

        def stages_up_to_main(task: int) -> tuple[Hashable, ...]:
            before, main, _ = self._around_main(state, task, batch)
            return before, main

        def begin(state: TrainerState, before: Sequence[TaskStage], main: TaskStage | None) -> TrainerState:
            for stage in before:
                if stage.epochs and not (self.epochs and train):
                    raise InputError(
                        f"this method trains in the stage '{stage.name}' before your steps: give trainer the epochs= "
                        "that your loop takes, and begin_task all the task's batches as train="
                    )
            loop = SideStageLoop(self, state, train or [batch], valid)
            loop.run_stages(before)
            return self.begin_stage(loop.state, main, steps) if main else loop.state

        return _by_task(state, stages_up_to_main, begin)

    def step(self, state: TrainerState, batch: Any, stage: TaskStage | None = None) -> tuple[TrainerState, Any]:
        """Take one optimiser step. It works under `jit`, `vmap`, `lax.scan`, and `pmap` with the trainer's `axis_name`.

        Args:
            state: from `begin_task` or `step`. If `begin_task` was needed and left out, the weights become NaN.
            batch: under `pmap`, this device's share.
            stage: one of `stages`, after `begin_stage`. By default it is the method's main stage.

        Returns:
            The next state, and the batch's means before the step: the objective's `"loss"`, and its `"accuracy"`,
                `"error"` or own metric. In an `Average` stage, they are what that measures.
        """
        state = jax.tree.map(jnp.asarray, state)
        examples = as_batch(batch, state.task, self.problem).replace(axis_name=self.axis_name)
        rate: Scalar = 1.0
        if self._around_main(state, 0, examples).before:
            # Traced code cannot raise an error if `begin_task` was left out, so it spoils the weights.
            rate = jnp.where(state.phase == NEW, jnp.nan, 1.0)
        # As constants, XLA would fold the method's settings into other arithmetic than it does in `run`.
        trainer = jax.lax.optimization_barrier(jax.tree.map(jnp.asarray, self))

        def one_step(state: TrainerState, stage: TaskStage | None) -> tuple[TrainerState, Any]:
            if stage is None:  # Such a method trains only in `end_task`.
                network = self._network_for(len(state.classes), examples)
                ctx = network.context(trainer.method, state.learner, StepInfo.of(state), "measure")
                return state._replace(step=state.step + 1), batch_metrics(ctx.forward(examples), examples, ctx)
            if stage.all_tasks and self.problem.scenario == "task" and not isinstance(batch, Batch):
                raise InputError("this method trains on all tasks so far: pass a cl_jax.Batch with each example's task")
            return trainer.run_steps(state, stage, lambda step, state: step(state, examples), rate)

        if stage is not None:
            return one_step(state, stage)
        state, metrics = _by_task(state, lambda task: (self._around_main(state, task, examples).main,), one_step)
        return state._replace(phase=jnp.int32(OPEN)), metrics

    def end_task(
        self, state: TrainerState, batches: Iterable[Any], *, valid: Iterable[Any] | None = None
    ) -> TrainerState:
        """Protect the task: take the Fisher information, fill the buffer, prune and retrain, or whatever else is due.

        Args:
            state: from `step`. Under `pmap`, pass one device's copy.
            batches: the task's training data, or a sample of it. An iterator is held in memory. Anything else that can
                be iterated is read once for each pass that the method makes.
            valid: the task's validation batches, for a method of your own that takes them.

        Returns:
            The state to pass to `begin_task` or `predict`.
        """
        if is_known(state.phase) and state.phase != OPEN:
            raise InputError("no task is open: call begin_task first")
        batches = repeatable(batches)
        valid = repeatable(valid)
        first = next(iter(batches), None)
        if first is None:
            raise InputError("end_task needs one batch of the task or more")

        def end(begun: TrainerState, after: Sequence[TaskStage]) -> TrainerState:
            loop = SideStageLoop(self, begun, batches, valid, steps_taken=state.step)
            loop.run_stages(after)
            return loop.state._replace(step=begun.step, steps_per_epoch=begun.steps_per_epoch, phase=jnp.int32(ENDED))

        return _by_task(state, lambda task: (self._around_main(state, task, first).after,), end)

    def predict(self, state: TrainerState, inputs: Any, task: Any = None) -> jax.Array:
        """Return the network's outputs with dropout off, also in the middle of a task.

        Args:
            state: any state.
            inputs: a batch of inputs.
            task: the batch's task, or `[examples]` of tasks. It may be None if the method and the scenario need none.

        Returns:
            Logits or values, `[examples, outputs]`. Logits that may not be predicted are hugely negative. Under
                `per_position` each position has them, and a model with its own output layer gives what it returns.
        """
        heads = self._heads_to_choose_from(state, task)
        return predicting.predict(self.network(len(state.classes), inputs), heads, self.method, state, inputs, task)

    def module(self, state: TrainerState, inputs: Any) -> Any:
        """Return the trained model with its gates and heads, as one Flax module that equals `predict`.

        It holds no optimiser, no importances and no replay buffer. Call this outside `jit`.

        Args:
            state: any state.
            inputs: a batch of one example or more, for its shapes.

        Returns:
            A module to call as `module(inputs, task)`. It is an NNX module if yours is, and else a bound Linen module.

        Examples:
            >>> import cl_jax, jax, numpy as np, optax
            >>> x, y = np.eye(4, dtype="float32"), np.array([0, 1, 1, 0])
            >>> trainer = cl_jax.trainer("xda", cl_jax.models.mlp([8]), optax.sgd(0.1), outputs=2)
            >>> state = trainer.begin_task(trainer.init(jax.random.key(0), x), (x, y))
            >>> module = trainer.module(state, x)
            >>> np.allclose(module(x, task=0), trainer.predict(state, x, task=0))
            True
        """
        capacity = len(state.classes)
        deployed = predicting.deployed(self.network(capacity, inputs), self.method, jax.tree.map(jnp.array, state))
        method, trained = self.method.for_predicting(deployed.learner)
        position = deployed._replace(learner=Learner())

        def predict(learner: Learner, inputs: Any, task: Any) -> jax.Array:
            network = self.network(capacity, inputs)
            heads = self._heads_to_choose_from(position, task)
            return predicting.predict_deployed(network, heads, method, position._replace(learner=learner), inputs, task)

        return trained_module(self.model, trained, with_automatic_axes(predict))

    def open_task(self, state: TrainerState, batch: Any, *, classes: Any = None) -> TrainerState:
        """Move on to the next task as `begin_task` does, but run none of its stages.

        Args:
            state: from `init`, or from the end of a task.
            batch: one of the task's batches, for its shapes.
            classes: the outputs that the task uses, as indices.

        Returns:
            The state to pass to `stages`.
        """
        task = state.task + (state.phase != NEW)
        examples = as_batch(batch, task, self.problem)
        if not is_known(task) and not self.tasks:
            raise InputError("begin_task may grow the state: call it outside jit and vmap, or give trainer its tasks=")
        if is_known(task) and task >= len(state.classes):
            if self.tasks:
                raise InputError(f"this trainer has a capacity of {self.tasks} tasks: give it a larger tasks=")
            larger = laid_over(self._all_outputs(capacity_for(int(task) + 1)), state.classes)
            state = self.grow(state, larger, examples)
        state = state._replace(task=jnp.int32(task), step=jnp.int32(0), phase=jnp.int32(OPEN))
        if classes is not None:
            if not self.problem.outputs:
                raise InputError("classes= needs a head of the trainer's: give trainer its outputs=")
            used = output_mask(classes, self.problem.outputs)
            state = state._replace(classes=jnp.asarray(state.classes).at[task].set(used))
        network = self._network_for(len(state.classes), examples)

        def prepare(state: TrainerState, is_first: bool) -> TrainerState:
            return initialisation.opened(network, self.optimizer, is_first, classes is not None, self.method, state)

        state = _by_task(state, lambda task: (task == 0,), prepare)
        if is_known(task):
            return state
        # Traced code cannot raise an error, but must not go on as if all were well.
        is_over_capacity = task >= len(state.classes)
        shared = jax.tree.map(lambda weight: jnp.where(is_over_capacity, jnp.nan, weight), state.learner.shared)
        return state._replace(learner=state.learner.replace(shared=shared))

    def seek(self, state: TrainerState, task: int, *, ended: bool = False) -> TrainerState:
        """Place a state in a task, and change nothing that it has learned. A loop that resumes needs this.

        Args:
            state: any state that has a place for the task.
            task: the task, counted from 0.
            ended: whether to place it after the task's end.

        Returns:
            The state to pass to `stages`, or to `predict` if the task has `ended`.
        """
        phase = ENDED if ended else OPEN
        return state._replace(task=np.int32(task), phase=np.int32(phase))  # type: ignore[arg-type]

    def stages(self, state: TrainerState, batch: Any = None, *, epochs: int = 0) -> list[TaskStage]:
        """Return the stages of the task that is open. Call it outside `jit`.

        Args:
            state: from `open_task`.
            batch: one of the task's batches, for its shapes.
            epochs: the task's epochs, in place of the trainer's.

        Returns:
            The stages, in the order in which they must run.

        Examples:
            >>> import cl_jax, jax, numpy as np, optax
            >>> batch = np.eye(2, dtype="float32"), np.array([0, 1])
            >>> trainer = cl_jax.trainer("packnet", cl_jax.models.mlp([4]), optax.sgd(0.1), outputs=2, epochs=10)
            >>> state = trainer.open_task(trainer.init(jax.random.key(0), batch[0]), batch)
            >>> [(stage.name, stage.epochs) for stage in trainer.stages(state, batch)]
            [('fit', 10), ('packnet.release_smallest', 0), ('retrain', 5)]
        """
        return self.plan(int(state.task), self._network_for(len(state.classes), batch), epochs)

    def begin_stage(self, state: TrainerState, stage: TaskStage, steps_per_epoch: Any = None) -> TrainerState:
        """Start a stage. A `Fit` gets a fresh optimiser, unless `train.keep_optimizer` is set.

        Args:
            state: from `open_task` or `end_stage`.
            stage: the next of `stages`.
            steps_per_epoch: the batches of one pass, from which hooks learn their `ctx.progress`.

        Returns:
            The state to pass to `step`, with the stage.
        """
        # A stream has no boundary at which to start afresh.
        starts_afresh = isinstance(stage.definition, Fit) and (stage.definition.draw or not self.problem.stream)
        if starts_afresh and not self.config.keep_optimizer:
            state = initialisation.with_new_optimizer(self.optimizer, self.method, state)
        steps = ENDLESS if steps_per_epoch is None else steps_per_epoch
        return state._replace(step=jnp.int32(0), steps_per_epoch=jnp.int32(steps))

    def run_steps(
        self,
        state: TrainerState,
        stage: TaskStage,
        loop: Callable[[StepFunction, TrainerState], tuple[TrainerState, Any]],
        rate: Scalar = 1.0,
    ) -> tuple[TrainerState, Any]:
        """Take many steps of a stage. They carry only the weights that the task uses, which is faster than `step`.

        Args:
            state: from `begin_stage`, `step` or `run_steps`.
            stage: one of `stages`.
            loop: gets a step function and a state, and returns the last state with anything else. It may be
                `lambda step, state: jax.lax.scan(step, state, batches)`.
            rate: a factor on the optimiser's updates, for a schedule.

        Returns:
            What `loop` returned, with the whole state.
        """
        method = self.method
        definition = stage.definition
        stage_info = StepInfo.of(state, stage.name, stage.repeat)

        def step(state: TrainerState, batch: Any) -> tuple[TrainerState, Any]:
            batch = as_batch(batch, state.task, self.problem)
            info = stage_info.at_step(state)
            state = state._replace(step=state.step + 1)
            if isinstance(definition, Fit):
                return train_step(method, self.optimizer, stage, state, batch, info, rate, self.config.join_batches)
            learner = state.learner
            ctx = stage.context(method, learner, info)
            if isinstance(definition, Sweep):
                learner = method.update(definition.visit, learner, batch, ctx=ctx)
                return state._replace(learner=strongly_typed(learner)), {}
            if isinstance(definition, Average):
                return state, method.call(definition.measure, learner, batch, ctx=ctx)
            raise InputError(f"the stage {stage.name} takes no batches: call end_stage")

        if not isinstance(definition, Fit):
            return loop(step, state)
        part, widen = narrowed(stage, self.optimizer, method, state, stage_info)
        part, result = loop(step, part)
        return widen(part), result

    def end_stage(self, state: TrainerState, stage: TaskStage, mean: Any = None) -> TrainerState:
        """Finish a stage. An `Apply` does all its work here, and the last stage ends the task.

        Args:
            state: from the stage's last step, or from `begin_stage` if it takes none.
            stage: the one that was begun.
            mean: for an `Average`, the mean of what its steps returned, with each batch weighted by its examples,
                or under the objective `"language"` by its scored tokens.

        Returns:
            The state to pass to `begin_stage`, or after the last stage to `open_task` or `predict`.
        """
        learner = state.learner
        definition = stage.definition
        ctx = self._context(state, stage)
        if isinstance(definition, Apply):
            learner = self.method.update(definition.change, learner, ctx=ctx)
        elif isinstance(definition, Average):
            learner = self.method.update(definition.use, learner, mean, ctx=ctx)
        phase = jnp.int32(jnp.where(stage.is_last, ENDED, OPEN))
        return state._replace(learner=strongly_typed(learner), phase=phase)

    def validate(self, state: TrainerState, batch: Any, stage: TaskStage) -> dict[str, jax.Array]:
        """Measure a batch with dropout off, and learn nothing.

        Args:
            state: any state within the stage.
            batch: validation examples.
            stage: the `Fit` that is running.

        Returns:
            The metrics of `step`. Here the `"loss"` includes the method's terms that need data, but not its `penalty`.
        """
        learner = state.learner
        batch = as_batch(batch, state.task, self.problem)
        ctx = self._context(state, stage)
        outputs = forward_all(self.method, learner, batch, ctx, joined=False)
        metrics = batch_metrics(outputs, batch, ctx)
        return metrics | {"loss": metrics["loss"] + self.method.loss(learner, batch, outputs, ctx)}

    def penalty(self, state: TrainerState, stage: TaskStage) -> jax.Array:
        """Return the sum of the method's terms that need no data, for a `state` within a `stage`."""
        learner = state.learner
        ctx = self._context(state, stage)
        quadratics = self.method.quadratics(learner, ctx)
        return self.method.penalty(learner, ctx) + sum(
            ops.ewc_penalty(learner.shared, term.anchor, term.stiffness, 1.0) for term in quadratics
        )

    def grow(self, state: TrainerState, classes: Any, batch: Any = None) -> TrainerState:
        """Return the `state` with a place for each row of `classes`. The `batch` tells the shapes, as in `stages`."""
        network = self._network_for(len(classes), batch)
        return initialisation.grown(network, self.optimizer, self.method, state._replace(classes=jnp.asarray(classes)))

    def network(self, capacity: int, inputs: Any = None, targets: Any = None, batch_size: int = 1) -> Network:
        """Return the model with heads for `capacity` tasks, traced for `inputs`, `targets` and a `batch_size`."""
        problem = with_shapes(self.problem, capacity, inputs, targets, batch_size)
        return make_network(self.model, self.method, replace(problem, adaptive=self.optimizer.is_adaptive))

    def plan(self, task: int, network: Network, epochs: int = 0) -> list[TaskStage]:
        """Return the stages of any `task` of so many `epochs`, for a `network`. Unlike `stages`, it needs no state."""
        epochs = epochs or self.epochs or Config.epochs
        return plan_stages(self.method, network, task, epochs, self.config.keep_statistics)

    def _all_outputs(self, capacity: int) -> jax.Array:
        """Return the `classes` in which each of so many tasks uses every output."""
        return jnp.ones((capacity, self.problem.outputs or 1), bool)

    def _context(self, state: TrainerState, stage: TaskStage) -> Context:
        return stage.context(self.method, state.learner, StepInfo.of(state, stage.name, stage.repeat))

    def _heads_to_choose_from(self, state: TrainerState, task: Any) -> int:
        """Return how many heads could answer for a `task` that may be None, and refuse one that was never learned."""
        learned = int(state.task) + 1 if is_known(state.task) else len(state.classes)
        if task is not None and is_known(task) and not 0 <= np.min(task) <= np.max(task) < learned:
            raise InputError(f"the state has tasks 0 to {learned - 1}, not {task}")
        return learned if task is None and self.problem.scenario == "task" else 1

    def _network_for(self, capacity: int, batch: Any) -> Network:
        if batch is None:
            return self.network(capacity)
        batch = as_batch(batch, 0, self.problem)
        devices = jax.lax.axis_size(batch.axis_name) if batch.axis_name else 1
        return self.network(capacity, batch.inputs, batch.labels, devices * len(batch.weight))

    def _around_main(self, state: TrainerState, task: int, batch: Any) -> AroundMain:
        return around_main(self.plan(task, self._network_for(len(state.classes), batch)))


def _by_task(state: TrainerState, arguments_for: Callable[[int], tuple[Hashable, ...]], run: Callable[..., Any]) -> Any:
    """Call `run(state, *arguments_for(task))`, although the state's task may be traced.

    Each distinct set of arguments then becomes a branch, and no method has many of them.
    """
    if is_known(state.task):
        return run(state, *arguments_for(int(state.task)))
    by_task = [arguments_for(task) for task in range(len(state.classes))]
    distinct = list(dict.fromkeys(by_task))
    if len(distinct) == 1:
        return run(state, *distinct[0])
    branches = [lambda state, arguments=arguments: run(state, *arguments) for arguments in distinct]
    branch_of_task = jnp.array([distinct.index(arguments) for arguments in by_task])
    return jax.lax.switch(branch_of_task[state.task], branches, state)
