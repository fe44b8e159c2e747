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
from cl_jax.core.values import Problem
from cl_jax.errors import Interrupted, RunError
from cl_jax.experiment.job.signals import StopRequest
from cl_jax.files import Content
from cl_jax.language import compiled
from cl_jax.language.batching import Group, grouped
from cl_jax.language.folder import SERVING
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.sources import TextTask
from cl_jax.ops.trees import Params
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints
from cl_jax.storage.stored_arrays import named_arrays, restored
from cl_jax.training.optimizer import Optimizer
from cl_jax.training.planning import TaskStage
from cl_jax.training.predicting import deployed
from cl_jax.training.state import ENDED, OPEN
from cl_jax.training.trainer import Trainer

WARM_UP_STEPS, LEAST_STEPS, MOST_EPOCHS = 5, 80, 10


def language_trainer(method: Combination, pretrained: Pretrained) -> Trainer:
    config = pretrained.config
    adam = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1.0, weight_decay=config.weight_decay))
    optimizer = optax.MultiSteps(adam, config.accumulate).gradient_transformation() if config.accumulate > 1 else adam
    problem = Problem("domain", 0, 0, (), config.batch_size, objective=LANGUAGE)
    method.check_problem(problem)
    return Trainer(method, pretrained.model, Optimizer(custom=optimizer), problem, TrainConfig(join_batches=True))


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
        self.trainer, self.base, self.task, self.number = trainer, base, task, number
        self.config, self.devices = pretrained.config, pretrained.devices
        self.rows = self.devices.padded(self.config.batch_size)
        groups = grouped(task.train, self.config.batch_size)
        enough = min(math.ceil(LEAST_STEPS * self.config.accumulate / len(groups)), MOST_EPOCHS)
        batch, self.length = groups[0].padded(self.rows), len(groups)

        # The state has a place for exactly the tasks so far, so that no step pays for later ones.
        resumes = bool(stored and not stored.record["serves"])
        classes, key = np.ones((number + 1, 1), bool), jax.random.key(self.config.seeds[0])
        state = trainer.init(
            key, batch.inputs, batch.targets, classes=classes if resumes or not stored else classes[1:]
        )
        self.cursor, self.mean = {"stage": 0, "step": 0}, None
        self._stored = stored.arrays if stored and resumes else {}
        if stored:
            wanted = {"learner": state.learner} | ({"optimizer": state.optimizer} if resumes else {})
            state = state._replace(**restored({"run": wanted}, stored.arrays)["run"])
            state = state if resumes else trainer.grow(state, classes, batch)
            self.cursor = stored.record["cursor"] if resumes else self.cursor
        self.state = self.devices.put(state._replace(task=jnp.int32(number), phase=jnp.int32(OPEN)))
        self.stages = trainer.stages(self.state, batch, epochs=self.config.epochs or enough)

    def run(self, saving: Saving, record: Content, advanced: Callable[[int, int], None]) -> None:
        for index, stage in list(enumerate(self.stages))[self.cursor["stage"] :]:
            groups = self._groups(stage)
            if not self.cursor["step"]:
                self.state = self.devices.put(self.trainer.begin_stage(self.state, stage, self.length))
            counts = {"step": np.int32(self.cursor["step"]), "steps_per_epoch": np.int32(self.length)}
            self.state = self.state._replace(**self.devices.put(counts))
            for step, group in list(enumerate(groups))[self.cursor["step"] :]:
                self._step(stage, group, step, groups)
                self.cursor["step"] = step + 1
                if stage.epochs:
                    advanced(step + 1, len(groups))
                if step + 1 < len(groups):
                    saving.offer(lambda: self.checkpoint(record))
            self.state = compiled.end_stage(self.devices, self.trainer, self.base, self.state, stage, self.mean)
            self.cursor, self.mean = {"stage": index + 1, "step": 0}, None
            saving.offer(lambda: self.checkpoint(record))

    def adapters(self) -> Params:
        """Return those that predict now that the task has ended."""
        return deployed(
            self.stages[0].network, self.trainer.method, self.state._replace(phase=jnp.int32(ENDED))
        ).learner.shared["body"]

    def checkpoint(self, record: Content, adapters: Params = None) -> Checkpoint:
        """With the `adapters` that predict, it ends the task. The next task starts a new optimiser."""
        run = {"learner": self.state.learner} | ({"optimizer": self.state.optimizer} if adapters is None else {})
        arrays = named_arrays({"run": run, "mean": self.mean, SERVING.rstrip("/"): adapters})
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise self._diverged()
        place = {"cursor": self.cursor, "learning": self.task.fingerprint, "serves": adapters is not None}
        return Checkpoint(arrays, place | {"record": record})

    def _step(self, stage: TaskStage, group: Group, step: int, groups: list[Group]) -> None:
        accumulate = self.config.accumulate
        updates, update = math.ceil(len(groups) / accumulate), step // accumulate
        warm_up = min(WARM_UP_STEPS, updates)
        rate = self.config.learning_rate * min((update + 1) / warm_up, (updates - update) / (updates - warm_up + 1))
        arguments: Any = (
            self.devices,
            self.trainer,
            self.base,
            self.state,
            stage,
            group.padded(self.rows),
            np.float32(rate),
        )
        self.state, value = compiled.step(*arguments)
        if isinstance(stage.definition, Average):
            if step and self.mean is None:
                self.mean = restored({"mean": value}, self._stored)["mean"]
            self.mean = compiled.added(self.mean, value, len(group.examples) / sum(len(own.examples) for own in groups))
        elif isinstance(stage.definition, Fit) and not np.isfinite(value["loss"]):
            raise self._diverged()

    def _groups(self, stage: TaskStage) -> list[Group]:
        def epoch(number: int) -> list[Group]:
            return grouped(self.task.train, self.config.batch_size, (self.config.seeds[0], self.number, number))

        if not isinstance(stage.definition, Fit):
            return [] if isinstance(stage.definition, Apply) else epoch(0)[: stage.definition.batches or None]
        groups = [group for number in range(stage.epochs) for group in epoch(number)]
        # The last step is filled with batches from the start, or what it has accumulated would be lost.
        steps = stage.steps or len(groups)
        return [groups[index % len(groups)] for index in range(steps + -steps % self.config.accumulate)]

    def _diverged(self) -> RunError:
        return RunError(f"training diverged on {self.task.name}: lower train.learning_rate, in another --out")
