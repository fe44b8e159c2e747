"""A language model's loop over the trainer: one task's stages, from wherever a checkpoint left them."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from cl_jax.config.schema import TrainConfig
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import LANGUAGE
from cl_jax.core.stages import Apply, Average, Fit
from cl_jax.core.values import Batch, Problem
from cl_jax.errors import Interrupted, RunError
from cl_jax.language import compiled
from cl_jax.language.batching import Group, steps_per_epoch, training_groups
from cl_jax.language.config import LanguageConfig
from cl_jax.language.folder import SERVING
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.tasks import TextTask
from cl_jax.ops.trees import Params
from cl_jax.pretrained.decoder import Tokens
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.files import Content
from cl_jax.storage.stored_arrays import named_arrays, restored
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import TaskStage
from cl_jax.training.predicting import deployed
from cl_jax.training.state import ENDED, OPEN, StepInfo
from cl_jax.training.trainer import Trainer

WARM_UP_STEPS = 5
LEAST_STEPS = 80
MOST_EPOCHS = 10


def language_trainer(method: Combination, pretrained: Pretrained) -> Trainer:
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

    def largest_step() -> tuple[Any, list[Tokens]]:
        state = trainer.init(jax.random.key(0), batch.inputs, batch.labels, classes=np.ones((number + 1, 1), bool))
        network = trainer.network(number + 1, batch.inputs, batch.labels)
        ctx = network.context(trainer.method, state.learner, StepInfo.of(state), "train")
        rehearsals = trainer.method.rehearsals(state.learner, dataclasses.replace(ctx, batch=batch))
        rehearsed = [rehearsal.batch.inputs for of_part in rehearsals.values() for rehearsal in of_part]
        return (state.learner, state.optimizer), [batch.inputs, *rehearsed]

    state, inputs = jax.eval_shape(largest_step)
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    pretrained.check_memory(pretrained.model.sizes, inputs, state_bytes)


@dataclasses.dataclass
class Saving:
    """When a task is saved before its end: now and then, and when a signal asks to stop."""

    checkpoints: Checkpoints
    interval: float
    stop: StopRequest
    saved_at: float = dataclasses.field(default_factory=time.monotonic)

    def offer(self, checkpoint: Callable[[], Checkpoint]) -> None:
        if self.stop.signal_number or time.monotonic() - self.saved_at >= self.interval:
            self.checkpoints.save(checkpoint())
            self.saved_at = time.monotonic()
        if self.stop.signal_number:
            raise Interrupted(self.stop.signal_number)


class TaskLoop:
    """It learns one task. `stored` is the checkpoint of the task before, or one from within this task."""

    def __init__(
        self,
        trainer: Trainer,
        pretrained: Pretrained,
        base: Params,
        task: TextTask,
        number: int,
        stored: Checkpoint | None,
    ) -> None:
        self.trainer = trainer
        self.pretrained = pretrained
        self.base = base
        self.task = task
        self.number = number
        self.config = pretrained.config
        self.devices = pretrained.devices
        self.cursor = {"stage": 0, "step": 0}
        self.mean: Any = None
        self._stored_arrays = {}
        self._started = time.perf_counter()

        steps = steps_per_epoch(len(task.train), self.config.batch_size * self.config.accumulate)
        self.batches_per_epoch = steps * self.config.accumulate
        # Every batch of the task divides its summed loss by this, so that every scored token weighs the same.
        self.token_count = sum(int(example.scored.sum()) for example in task.train) / self.batches_per_epoch
        batch = self._batch(_task_groups(task, self.config, number, epochs=1)[0])

        # The state has a place for exactly the tasks so far, so that no step pays for later ones.
        classes = np.ones((number + 1, 1), bool)
        key = jax.random.key(self.config.seeds[0])
        if stored is None:
            state = trainer.init(key, batch.inputs, batch.labels, classes=classes)
        elif stored.record["serves"]:
            state = trainer.init(key, batch.inputs, batch.labels, classes=classes[1:])
            state = state._replace(**restored({"run": {"learner": state.learner}}, stored.arrays)["run"])
            state = trainer.grow(state, classes, batch)
        else:
            state = trainer.init(key, batch.inputs, batch.labels, classes=classes)
            wanted = {"learner": state.learner, "optimizer": state.optimizer}
            state = state._replace(**restored({"run": wanted}, stored.arrays)["run"])
            self.cursor = stored.record["cursor"]
            self._stored_arrays = stored.arrays
            self._started -= stored.record.get("seconds", 0)
        self.state = self.devices.put(state._replace(task=jnp.int32(number), phase=jnp.int32(OPEN)))
        epochs = self.config.epochs or min(math.ceil(LEAST_STEPS / steps), MOST_EPOCHS)
        self.stages = trainer.stages(self.state, batch, epochs=epochs)

    @property
    def seconds(self) -> float:
        """The time spent on this task, including that before it was resumed."""
        return time.perf_counter() - self._started

    def run(self, saving: Saving, record: Content, advanced: Callable[[int, int], None]) -> None:
        for index in range(self.cursor["stage"], len(self.stages)):
            stage = self.stages[index]
            groups = self._groups(stage)
            if not self.cursor["step"]:
                self.state = self.devices.put(self.trainer.begin_stage(self.state, stage, self.batches_per_epoch))
            counts = {"step": np.int32(self.cursor["step"]), "steps_per_epoch": np.int32(self.batches_per_epoch)}
            self.state = self.state._replace(**self.devices.put(counts))
            stage_tokens = sum(group.scored_tokens for group in groups)
            for step in range(self.cursor["step"], len(groups)):
                value = self._step(stage, groups[step], self._rate(step, len(groups)))
                if isinstance(stage.definition, Average):
                    self._add_to_mean(value, groups[step].scored_tokens / stage_tokens)
                self.cursor["step"] = step + 1
                if stage.epochs:
                    advanced(step + 1, len(groups))
                if step + 1 < len(groups):
                    saving.offer(lambda: self.checkpoint(record))
            self.state = compiled.end_stage(self.devices, self.trainer, self.base, self.state, stage, self.mean)
            self.cursor = {"stage": index + 1, "step": 0}
            self.mean = None
            saving.offer(lambda: self.checkpoint(record))

    def adapters(self) -> Params:
        """Return those that predict now that the task has ended."""
        ended = self.state._replace(phase=jnp.int32(ENDED))
        return deployed(self.stages[0].network, self.trainer.method, ended).learner.shared["body"]

    def checkpoint(self, record: Content, adapters: Params = None) -> Checkpoint:
        """Return all that resuming needs. With the `adapters` that predict, it ends the task."""
        run = {"learner": self.state.learner}
        if adapters is None:  # The next task starts a new optimiser.
            run["optimizer"] = self.state.optimizer
        arrays = named_arrays({"run": run, "mean": self.mean, SERVING.rstrip("/"): adapters})
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged()
        progress = {
            "cursor": self.cursor,
            "learning": self.task.source.fingerprint,
            "serves": adapters is not None,
            "seconds": self.seconds,
        }
        return Checkpoint(arrays, progress | {"record": record})

    def _batch(self, group: Group) -> Batch:
        return self.pretrained.batch(group, self.number).replace(token_count=np.float32(self.token_count))

    def _rate(self, batch_number: int, batches: int) -> float:
        """Return the learning rate, which rises for a few steps and then falls linearly."""
        step = batch_number // self.config.accumulate
        steps = math.ceil(batches / self.config.accumulate)
        warm_up = min(WARM_UP_STEPS, steps)
        return self.config.learning_rate * min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))

    def _step(self, stage: TaskStage, group: Group, rate: float) -> Any:
        batch = self._batch(group)
        self.state, value = compiled.step(
            self.devices, self.trainer, self.base, self.state, stage, batch, np.float32(rate)
        )
        if isinstance(stage.definition, Fit) and not np.isfinite(value["loss"]):
            raise self._diverged()
        return value

    def _add_to_mean(self, value: Any, share: float) -> None:
        if self.cursor["step"] and self.mean is None:
            self.mean = restored({"mean": value}, self._stored_arrays)["mean"]
        self.mean = compiled.added(self.mean, value, share)

    def _groups(self, stage: TaskStage) -> list[Group]:
        if isinstance(stage.definition, Apply):
            return []
        groups = _task_groups(self.task, self.config, self.number, max(stage.epochs, 1))
        if not isinstance(stage.definition, Fit):
            return groups[: stage.definition.batches or None]
        # The last step must be whole, or what it has accumulated would be lost.
        count = stage.steps or len(groups)
        count += -count % self.config.accumulate
        return [groups[index % len(groups)] for index in range(count)]

    def _diverged(self) -> RunError:
        return RunError(f"training diverged on {self.task.name}: lower train.learning_rate, in another --out")


def _task_groups(task: TextTask, config: LanguageConfig, number: int, epochs: int) -> list[Group]:
    return training_groups(task.train, config.batch_size, config.accumulate, epochs, (config.seeds[0], number))
