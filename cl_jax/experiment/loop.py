"""The experiment's loop: over tasks, their stages, epochs and chunks of batches, from wherever the cursor stands."""

import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from cl_jax.core.stages import Apply, Fit, Sweep
from cl_jax.experiment import compiled
from cl_jax.experiment import record as plasticity
from cl_jax.experiment import streams as anytime
from cl_jax.experiment.accuracy import evaluate
from cl_jax.experiment.batches import WEIGHT, Chunk, balanced_tail
from cl_jax.experiment.record import record_before_task, record_task
from cl_jax.experiment.schedule import Plateau, Schedule
from cl_jax.experiment.session import Cursor, Session
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import stage_number


def learn_sequence(session: Session) -> None:
    """Learn the remaining tasks, and fill `session.record`."""
    count, config = len(session.job.tasks), session.job.config
    while (task := session.cursor.task) < count:
        session.open_task(task)
        record_before_task(session, task)
        learn_task(session)
        if (visit := session.cursor.visit) + 1 < config.stream.visits and config.is_stream:
            # Only a stream's last visit is recorded.
            session.cursor = Cursor((task + 1) % count, visit=visit + (task + 1) // count)
            session.chance_to_save()
            continue
        record_task(session, task)
        session.cursor = Cursor(task + 1, visit=visit)
        if serves := session.job.tests_all_after(task):
            session.save(serves=True)
        session.listener.task_ended(task, session.record["accuracy"][-1])
        if not serves:
            session.chance_to_save()
        elif task + 1 < count:
            session.stop_if_asked()


def learn_only(session: Session, last: int) -> None:
    """Joint training carries nothing from task to task, so a reference needs only the task `last`."""
    session.cursor.task = last
    session.open_task(last)
    learn_task(session)
    session.record["accuracy"] = evaluate(session.job, session.job.method, session.state, last, range(last + 1))[
        "accuracy"
    ]
    session.listener.task_ended(last, session.record["accuracy"])


def learn_task(session: Session) -> None:
    """Run the task's remaining stages, and leave the cursor past the last."""
    job, task, visit = session.job, session.cursor.task, session.cursor.visit
    stages = job.stages(task, visit)
    epochs, arrival = np.cumsum([0, *(stage.epochs for stage in stages)]), anytime.arrival_stage(job, stages)
    for index, stage in list(enumerate(stages))[session.cursor.stage :]:
        mean = None
        is_timed = not epochs[-1]  # A method that takes no steps trains in its other stages.
        due = anytime.due_batches(job, visit, task) if stage is arrival else []
        if isinstance(stage.definition, Fit):
            _fit(session, stage, epochs[index : index + 2] / epochs[-1], due)
        elif not isinstance(stage.definition, Apply):
            mean = _visit(session, stage, due, is_timed)
        started = time.perf_counter()
        session.state = compiled.end_stage(job.devices, job.trainer, session.state, stage, mean)
        if is_timed:
            jax.block_until_ready(session.state)
            session.spend("training_seconds", time.perf_counter() - started)
        session.cursor, session.scratch = Cursor(task, index + 1, visit=visit), None
        if not stage.is_last:
            session.chance_to_save()
    anytime.evaluate_at_end(session)


def _fit(session: Session, stage: TaskStage, span: np.ndarray, due: list[int]) -> None:
    """`span` is the part of the task's progress that this stage makes."""
    job, at, train = session.job, session.cursor, session.job.config.train
    unit = train.learning_rate if job.trainer.optimizer.custom else 1
    schedule = Schedule(train, at.task == 0, 1 if stage.steps else stage.epochs, unit)
    is_plateau, history = train.schedule == "plateau" and not stage.steps, session.record.setdefault("history", [])
    if at.plateau is None:
        at.plateau = Plateau(schedule.first_rate)
        session.state = compiled.begin_stage(job.devices, job.trainer, session.state, stage, 1)
    session.resume_scratch(session.state.learner)

    while at.epoch < schedule.epochs and not at.plateau.exhausted:
        batches, started = _epoch(session, stage), time.perf_counter()
        if not is_plateau:
            at.plateau.rate = schedule.planned_rate(at.epoch)
        for chunk in _rest_of_pass(session, batches, due):
            session.state, report = session.fit(job.trainer, session.state, stage, chunk, np.float32(at.plateau.rate))
            if not report.finite:
                raise session.diverged()
            at.epoch_loss += float(report.sums["loss"])
            if "accuracy" in report.sums and not stage.steps:
                plasticity.record_steps(session, float(report.sums["accuracy"]), int(chunk.length))
            anytime.record_contexts(session, report.contexts, int(chunk.length))
            session.spend("training_seconds", time.perf_counter() - max(started, session.paused_until))
            started, done = time.perf_counter(), (at.epoch + (at.batch + chunk.length) / len(batches)) / schedule.epochs
            session.listener.advanced(at.task, at.epoch, float(np.interp(done, (0, 1), span)))
        entry: dict[str, Any] = {"task": at.task, "stage": stage.name, "epoch": at.epoch, "rate": at.plateau.rate}
        entry["loss"] = at.epoch_loss / len(batches)
        entry |= {name: np.asarray(values).tolist() for name, values in report.monitors.items()}
        if is_plateau:
            entry["valid_objective"], entry[f"valid_{job.problem.objective.metric_name}"] = _validate(session, stage)
            previous_best, at.plateau = at.plateau.best, schedule.after_epoch(at.plateau, entry["valid_objective"])
            if at.plateau.best != previous_best:
                # The method's state goes with the weights, or it would describe those of another epoch.
                session.scratch = compiled.copy(session.state.learner)
        history.append(entry)
        session.listener.epoch_ended(entry, len(history))
        at.epoch, at.batch, at.epoch_loss = at.epoch + 1, 0, 0.0
        session.chance_to_save()
    if session.scratch is not None:
        session.state = session.state._replace(learner=session.scratch)


def _visit(session: Session, stage: TaskStage, due: list[int], is_timed: bool) -> Any:
    """Run a `Sweep` or an `Average` over the batches in the order of the first epoch, and return the mean."""
    started = time.perf_counter()
    job, at, wanted = session.job, session.cursor, stage.definition
    shuffle = (job.seed, at.task, stage_number(Fit.name), 0, 0)
    batches = job.batches(_tasks(session, stage), stage.split, shuffle, wanted.batch_size)[: wanted.batches or None]
    examples, session.scratch = np.float32(batches[..., WEIGHT].sum()), {}
    if not isinstance(wanted, Sweep):
        session.scratch = compiled.zero_mean(job.trainer, session.state, stage, next(job.chunks(batches[:1])))
        session.resume_scratch(session.scratch)
    for chunk in _rest_of_pass(session, batches, due):
        visited = compiled.visit(job.trainer, session.state, stage, chunk, session.scratch, examples)
        session.state, session.scratch = jax.block_until_ready(visited)
        if is_timed:  # The time is recorded for each chunk, so that a checkpoint within the stage has it.
            session.spend("training_seconds", time.perf_counter() - max(started, session.paused_until))
    return session.scratch


def _validate(session: Session, stage: TaskStage) -> list[float]:
    job = session.job
    batches = job.batches(_tasks(session, stage), "valid")
    sums = [np.asarray(compiled.validate(job.trainer, session.state, stage, chunk)) for chunk in job.chunks(batches)]
    means = np.sum(sums, axis=0, dtype=float) / batches[..., WEIGHT].sum()
    if not np.isfinite(means).all():
        raise session.diverged()
    return means.tolist()


def _epoch(session: Session, stage: TaskStage) -> np.ndarray:
    """A stage that draws its own batches is given the task's all the same, and they only count its steps."""
    job, at = session.job, session.cursor
    shuffle = (job.seed, at.task, stage_number(stage.name), stage.repeat, at.epoch)
    batches = job.batches(_tasks(session, stage), "train", shuffle)
    if job.config.train.balance_tail and not job.config.is_stream:
        batches = balanced_tail(batches, job.config.train.batch_size)
    return np.resize(batches, (stage.steps, *batches.shape[1:])) if stage.steps else batches


def _tasks(session: Session, stage: TaskStage) -> Sequence[int]:
    return range(session.cursor.task + 1) if stage.all_tasks else [session.cursor.task]


def _rest_of_pass(session: Session, batches: np.ndarray, due: Sequence[int]) -> Iterator[Chunk]:
    """After the caller has handled each chunk, the cursor moves, and the run may be tested and saved."""
    at = session.cursor
    session.count_steps(at.epoch * len(batches) + at.batch, len(batches))
    for stop in [*(mark for mark in due if at.batch < mark < len(batches)), len(batches)]:
        for chunk in session.job.chunks(batches[at.batch : stop]):
            yield chunk
            at.batch += int(chunk.length)
            if at.batch < len(batches):
                if at.batch == stop:
                    anytime.evaluate_now(session, stop)
                session.chance_to_save()
