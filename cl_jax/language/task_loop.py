"""Training a language model on one task, from wherever a checkpoint left it."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.config.schema import TrainConfig
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Apply, Average, Fit
from cl_jax.core.values import Batch, Problem
from cl_jax.errors import RunError
from cl_jax.language.batching import Group, steps_per_epoch, training_groups
from cl_jax.language.config import LanguageConfig
from cl_jax.language.folder import SERVING
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.tasks import TextTask
from cl_jax.ops.trees import Params
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.runtime.devices import Devices
from cl_jax.storage.files import Content
from cl_jax.storage.stored_arrays import Arrays, Checkpoint, named_arrays, restored
from cl_jax.training.loop import Cursor, Saver, StageLoop
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import TaskStage
from cl_jax.training.predicting import deployed
from cl_jax.training.state import StepInfo, TrainerState
from cl_jax.training.trainer import Trainer

WARM_UP_STEPS = 5
LEAST_STEPS = 80  # Unless its epochs are given, a small task gets enough of them for so many steps.
MOST_EPOCHS = 10
LOSS_DECAY = 0.8  # The loss that is shown is a running mean.


class Progress(NamedTuple):
    """How far a stage of training has come."""

    step: int
    steps: int
    loss: float | None  # It is None while the first step compiles.
    is_last: bool


def language_trainer(method: Combination, pretrained: Pretrained) -> Trainer:
    """Return the trainer of a model's adapters. Its optimiser has a rate of 1, on which the loop puts a factor."""
    config = pretrained.config
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.0, weight_decay=config.weight_decay))
    if config.accumulate > 1:
        optimizer = optax.MultiSteps(optimizer, config.accumulate).gradient_transformation()
    problem = Problem("domain", 0, 0, (), config.batch_size, objective=LANGUAGE)
    method.check_problem(problem)
    return Trainer(method, pretrained.model, Optimizer(custom=optimizer), problem, TrainConfig(join_batches=True))


def check_memory(trainer: Trainer, pretrained: Pretrained, task: TextTask, number: int) -> None:
    """Refuse a task if its largest step, with all that the method stores and rehearses, cannot fit."""
    groups = _task_groups(task, pretrained.config, number, epochs=1)
    batch = pretrained.batch(max(groups, key=lambda group: group.shape.tokens))
    network = trainer.network(number + 1, batch.inputs, batch.labels)

    def largest_step() -> tuple[Any, list[Tokens]]:
        state = trainer.init(jax.random.key(0), batch.inputs, batch.labels, classes=np.ones((number + 1, 1), bool))
        ctx = network.context(trainer.method, state.learner, StepInfo.of(state), "train")
        rehearsals = trainer.method.rehearsals(state.learner, dataclasses.replace(ctx, batch=batch))
        rehearsed = [rehearsal.batch.inputs for of_part in rehearsals.values() for rehearsal in of_part]
        return (state.learner, state.optimizer), [batch.inputs, *rehearsed]

    state, inputs = jax.eval_shape(largest_step)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    # A Fisher information is such an average, and is taken from the logits of a whole batch.
    all_logits = any(isinstance(stage.definition, Average) for stage in trainer.plan(number, network))
    pretrained.check_memory(pretrained.model.architecture, inputs, state_bytes, all_logits)


class TaskLoop(StageLoop):
    """The loop over one task. `stored` is the checkpoint of the task before, or one from within this task.

    A stage takes the batches of all its epochs in a single pass, because their shapes are chosen together. The base
    model's weights are an argument of each compiled function, and never part of what it returns. So they are not
    copied, not compiled in, and not stored.
    """

    def __init__(
        self,
        trainer: Trainer,
        pretrained: Pretrained,
        task: TextTask,
        number: int,
        stored: Checkpoint | None = None,
        saver: Saver | None = None,
        record: Content | None = None,
    ) -> None:
        self._saver = saver
        self._record = record  # Each checkpoint holds this.
        self.trainer = trainer
        self.pretrained = pretrained
        self.base = pretrained.weights()
        self.task = task
        self.number = number
        self.config = pretrained.config
        self._started = time.perf_counter()
        self._groups: list[Group] = []  # These are the batches of the cursor's stage.
        self._stage_tokens = 0
        self._losses: list[jax.Array] = []  # These steps' losses have not been read yet.
        self._mean_loss: float | None = None

        step_size = self.config.batch_size * self.config.accumulate
        examples = task.examples_of(epoch=0)
        self.batches_per_epoch = steps_per_epoch(len(examples), step_size) * self.config.accumulate
        # Every batch of the task divides its summed loss by this, so that every scored token weighs the same.
        self.token_count = sum(int(example.scored.sum()) for example in examples) / self.batches_per_epoch
        batch = self._batch(_task_groups(task, self.config, number, epochs=1)[0])

        resumes = stored is not None and not stored.record["serves"]
        state = self._first_state(batch, None if resumes else stored)
        state = pretrained.devices.put(trainer.seek(state, number))
        super().__init__(state, Cursor(number), pretrained.devices)
        if stored is not None and resumes:
            self.restore(stored)
            self._started -= stored.record.get("seconds", 0)
        usual_epochs = math.ceil(LEAST_STEPS / steps_per_epoch(len(task.train), step_size))
        epochs = self.config.epochs or min(usual_epochs, MOST_EPOCHS)
        self.stages = trainer.stages(self.state, batch, epochs=epochs)

    @property
    def seconds(self) -> float:
        """The time spent on this task, including that before it was resumed."""
        return time.perf_counter() - self._started

    def prepare(self, stored: Arrays | None) -> Arrays:
        """Run the stages that come first and take no data, or take their `stored` result. Return what they changed."""
        stages = list(itertools.takewhile(lambda stage: isinstance(stage.definition, Apply), self.stages))
        untouched = named_arrays(jax.tree.map(np.array, self.state.learner))
        if stored is None:
            for stage in stages:
                self.begin_stage(stage)
                self.end_stage(stage)
            prepared = named_arrays(jax.tree.map(np.array, self.state.learner))
            stored = {name: array for name, array in prepared.items() if not np.array_equal(array, untouched[name])}
        learner = restored(self.state.learner, untouched | stored)
        self.state = self.state._replace(learner=self.devices.put(learner))
        self.cursor = Cursor(self.number, len(stages))
        return stored

    def start_from(self, adapters: Params) -> None:
        """Train on from these adapters, and not from the base model."""
        learner = self.state.learner.replace(shared={"body": self.devices.put(jax.tree.map(np.array, adapters))})
        self.state = self.state._replace(learner=learner)

    def run(self, advanced: Callable[[Progress], None]) -> None:
        """Learn the rest of the task. `advanced` is called before each step of training."""
        self._advanced = advanced
        self.run_stages(self.stages)
        self.pause()

    def first_batches(self, count: int) -> list[Tokens]:
        """Return the inputs of so many of the first epoch's batches."""
        groups = _task_groups(self.task, self.config, self.number, epochs=1)
        return [self._batch(group).inputs for group in groups[:count]]

    def adapters(self) -> Params:
        """Return the adapters that predict once the task has ended."""
        ended = self.trainer.seek(self.state, self.number, ended=True)
        return deployed(self.stages[0].network, self.trainer.method, ended).learner.shared["body"]

    def checkpoint(self, adapters: Params = None) -> Checkpoint:
        """Return all that resuming needs. With the `adapters` that predict, it ends the task."""
        ends_task = adapters is not None
        trees = {}
        if ends_task:
            # The next task starts a new optimiser, so this one is left out.
            trees = {"run": {"learner": self.state.learner}, SERVING: adapters}
        progress = {"learning": self.task.source.fingerprint, "serves": ends_task, "seconds": self.seconds}
        return self.make_checkpoint(trees, progress | {"record": self._record})

    def begin_stage(self, stage: TaskStage) -> None:
        self.state = self.devices.put(self.trainer.begin_stage(self.state, stage, self.batches_per_epoch))

    def chunks(self, stage: TaskStage) -> list[Group]:
        self._groups = self._stage_groups(stage)
        self._stage_tokens = sum(group.scored_tokens for group in self._groups)
        self.count_steps(self.cursor.batch, self.batches_per_epoch)
        return self._groups[self.cursor.batch :]

    def take_steps(self, stage: TaskStage, chunk: Group) -> int:
        if isinstance(stage.definition, Fit):
            step = self.cursor.batch // self.config.accumulate
            steps = len(self._groups) // self.config.accumulate
            self._advanced(Progress(step, steps, self._mean_loss, self.cursor.batch + 1 == len(self._groups)))
        batch = self._batch(chunk)
        self.state, value = take_step(self.devices, self.trainer, self.base, self.state, stage, batch, self._rate())
        if isinstance(stage.definition, Fit):
            self._note_loss(value)
        elif isinstance(stage.definition, Average):
            self.restore_scratch(value)
            self.scratch = _add_share(self.scratch, value, chunk.scored_tokens / self._stage_tokens)
        return 1

    def end_stage(self, stage: TaskStage) -> None:
        self.state = _end_stage(self.devices, self.trainer, self.base, self.state, stage, self.scratch)

    def pause(self) -> None:
        if saver := self._saver:
            saver.offer(lambda: saver.save(self.checkpoint()))

    def diverged(self) -> RunError:
        return RunError(f"training diverged on {self.task.name}: lower train.learning_rate, in another --out")

    def _note_loss(self, loss: jax.Array) -> None:
        """Read the loss of the step before, so that the device has its next step while the host prepares another."""
        self._losses.append(loss)
        if len(self._losses) == 1 and self._mean_loss is not None:
            return
        latest = float(self._losses.pop(0))
        if not math.isfinite(latest):
            raise self.diverged()
        mean = latest if self._mean_loss is None else self._mean_loss
        self._mean_loss = LOSS_DECAY * mean + (1 - LOSS_DECAY) * latest

    def _first_state(self, batch: Batch, earlier: Checkpoint | None) -> TrainerState:
        """Return the state with which the task begins, after the `earlier` task if there is one."""
        # The state has a place for exactly the tasks so far, so that no step pays for later ones.
        classes = np.ones((self.number + 1, 1), bool)
        key = jax.random.key(self.config.seeds[0])
        if earlier is None:
            return self.trainer.init(key, batch.inputs, batch.labels, classes=classes)
        state = self.trainer.init(key, batch.inputs, batch.labels, classes=classes[1:])
        learned = restored({"run": {"learner": state.learner}}, earlier.arrays)["run"]
        return self.trainer.grow(state._replace(**learned), classes, batch)

    def _batch(self, group: Group) -> Batch:
        return self.pretrained.batch(group, self.number).replace(token_count=np.float32(self.token_count))

    def _rate(self) -> np.float32:
        """Return the learning rate of the cursor's batch. It rises for a few steps and then falls linearly."""
        step = self.cursor.batch // self.config.accumulate
        steps = math.ceil(len(self._groups) / self.config.accumulate)
        warm_up = min(WARM_UP_STEPS, steps)
        rising = (step + 1) / warm_up
        falling = (steps - step) / (steps - warm_up + 1)
        return np.float32(self.config.learning_rate * min(rising, falling))

    def _stage_groups(self, stage: TaskStage) -> list[Group]:
        groups = _task_groups(self.task, self.config, self.number, max(stage.epochs, 1))
        if not isinstance(stage.definition, Fit):
            return groups[: stage.definition.batches or None]
        # The last step must be whole, or what it has accumulated would be lost.
        count = stage.steps or len(groups)
        if self.config.max_steps:
            count = min(count, self.config.max_steps * self.config.accumulate)
        count += -count % self.config.accumulate
        return [groups[index % len(groups)] for index in range(count)]


def _task_groups(task: TextTask, config: LanguageConfig, number: int, epochs: int) -> list[Group]:
    if config.max_steps:  # Later epochs would never be reached.
        steps = steps_per_epoch(len(task.train), config.batch_size * config.accumulate)
        epochs = min(epochs, math.ceil(config.max_steps / steps))
    examples = [task.examples_of(epoch) for epoch in range(epochs)]
    return training_groups(examples, config.batch_size, config.accumulate, (config.seeds[0], number))


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def take_step(
    devices: Devices, trainer: Trainer, base: Params, state: TrainerState, stage: TaskStage, batch: Batch, rate: Any
) -> tuple[TrainerState, Any]:
    """Take one step of a stage, and return the next state with what the step measured."""
    batch = _sharded(batch, devices)
    state, value = trainer.run_steps(_with_base(state, base), stage, lambda step, state: step(state, batch), rate)
    if isinstance(stage.definition, Fit):
        value = value["loss"]  # The accuracy would need all logits at once.
    return devices.replicate((_with_base(state, None), value))


@partial(jax.jit, static_argnums=(0, 1))
def batch_scores(devices: Devices, model: LanguageModel, base: Params, adapters: Params, batch: Batch) -> jax.Array:
    """Return each example's summed loss, and whether each of its scored tokens is the likeliest: `[examples, 2]`."""
    batch = _sharded(batch, devices)
    targets = batch.labels
    (hidden,) = model.hidden(adapters, base, [batch.inputs])
    losses, is_likeliest = model.score(adapters, base, hidden, targets)
    is_exact = jnp.all(is_likeliest | (targets < 0), axis=1)
    return jnp.stack([losses.sum(axis=1), is_exact], axis=1)


@partial(jax.jit, static_argnums=0, donate_argnums=3)
def _end_stage(
    devices: Devices, trainer: Trainer, base: Params, state: TrainerState, stage: TaskStage, mean: Any
) -> TrainerState:
    state = trainer.end_stage(_with_base(state, base), stage, mean)
    return devices.replicate(_with_base(state, None))


@jax.jit
def _add_share(mean: Any, value: Any, share: Any) -> Any:
    """Add a batch's share to a mean, which is None before the first batch."""
    return optax.tree.scale(share, value) if mean is None else optax.tree.add_scale(mean, share, value)


def _sharded(batch: Batch, devices: Devices) -> Batch:
    inputs, labels, weight = devices.shard((batch.inputs, batch.labels, batch.weight))
    return batch.replace(inputs=inputs, labels=labels, weight=weight)


def _with_base(state: TrainerState, base: Params) -> TrainerState:
    """Put the base model's weights where the model finds them: in the learner's statistics, which are not trained."""
    return state._replace(learner=state.learner.replace(stats=base))
