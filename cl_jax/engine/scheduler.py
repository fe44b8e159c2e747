"""Runs one task's stages from wherever the cursor stands.

These are generators: they yield each dispatch of training steps and are sent its result, so that `lockstep` can run
one job alone, or several under `vmap`.
"""

import dataclasses
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.core.composition import Hook
from cl_jax.core.stages import Apply, Average, Fit, Stage, Sweep
from cl_jax.engine import kernels
from cl_jax.engine.anytime import due_batches, evaluate_now, record_contexts
from cl_jax.engine.batches import WEIGHT, Pool, balanced_tail, index_batches
from cl_jax.engine.job import Job
from cl_jax.engine.kernels import Work
from cl_jax.engine.schedule import Plateau
from cl_jax.engine.session import Cursor, Session
from cl_jax.training.clock import Clock
from cl_jax.training.network import Network
from cl_jax.training.passes import Stream, streams
from cl_jax.training.state import TrainState
from cl_jax.training.step import Fitting, fitting_of

(FIRST_FIT,) = streams([Fit()])


class Dispatch(NamedTuple):
    """The arguments of `kernels.fit`."""

    fitting: Fitting
    pool: Pool
    state: TrainState
    work: Work
    rate: Any


Training = Generator[Dispatch, tuple[TrainState, kernels.FitReport], None]


def learn_task(session: Session) -> Training:
    """Leaves the cursor past the task's last stage."""
    task, visit = session.cursor.task, session.cursor.visit
    stages = session.job.plan(task)
    shares = np.cumsum([0, *(stage.epoch_share if isinstance(stage, Fit) else 0 for stage in stages)])
    for index, (stage, (name, count)) in list(enumerate(zip(stages, streams(stages), strict=True)))[
        session.cursor.stage :
    ]:
        started, stream = time.perf_counter(), (name, count + visit * len(stages))
        due = due_batches(session.job, visit, task) if session.job.stream and stage is _taker(stages) else []
        if isinstance(stage, Fit):
            yield from _fit(session, stage, stream, shares[index : index + 2] / shares[-1], due)
        elif isinstance(stage, Apply):
            _apply(session, stage.change, stream)
        elif isinstance(stage, Sweep):
            _sweep(session, stage, stream, due)
        else:
            _average(session, stage, stream)
        if not shares[-1]:  # a method that takes no steps trains in its other stages
            jax.block_until_ready(session.state)
            session.spend("training_seconds", time.perf_counter() - started)
        session.cursor, session.scratch = Cursor(task, index + 1, visit=visit), None
        if index + 1 < len(stages):
            session.chance_to_save()


def _taker(stages: list[Stage]) -> Stage | None:
    """The stage in which a stream's examples count as arriving."""
    fits: list[Stage] = [stage for stage in stages if isinstance(stage, Fit) and not stage.steps]
    return fits[0] if fits else next((stage for stage in stages if isinstance(stage, Sweep)), None)


def steps_per_dispatch(network: Network) -> int:
    """Enough to hide the cost of a dispatch; few enough that Ctrl-C is answered within a second or two."""
    if not network.model.runs_in_loops:
        return 1
    if jax.default_backend() != "cpu":
        return 256
    return int(np.clip(5e7 // (network.problem.batch_size * network.activations), 4, 128))


def _fit(session: Session, stage: Fit, stream: Stream, span: np.ndarray, due: list[int]) -> Training:
    job, at, schedule = session.job, session.cursor, session.job.schedule.for_task(session.cursor.task)
    if stage.steps:
        schedule = dataclasses.replace(schedule, kind="fixed", epochs=1)
    fitting = fitting_of(
        job.network, job.optimizer, job.method, stage, at.task, schedule.keep_statistics, schedule.join_batches
    )
    tasks = range(at.task + 1) if stage.all_tasks else [at.task]
    epochs, history = schedule.epochs_for(stage.epoch_share), session.record.setdefault("history", [])
    if at.plateau is None:
        at.plateau = Plateau(schedule.rate)
        keeps = schedule.keep_optimizer or (job.stream and not stage.steps)  # a stream has no boundary to reset at
        if not keeps and jax.tree.leaves(session.state.optimizer):
            session.state = kernels.reset_optimizer(job.optimizer, job.method, job.tables, session.state)
    session.resume_scratch(session.state.learner)

    while at.epoch < epochs and not at.plateau.exhausted:
        batches = _batches(job, tasks, "train", shuffle=(job.seed, at.task, *stream, at.epoch))
        if schedule.balance_tail and not job.stream:
            batches = balanced_tail(batches, job.network.problem.batch_size)
        if stage.steps:
            batches = np.resize(batches, (stage.steps, *batches.shape[1:]))
        if schedule.kind != "plateau":
            at.plateau.rate = schedule.planned_rate(at.epoch, epochs)
        started = time.perf_counter()
        for pool, work in _dispatches(session, batches, job.clock(at.task, *stream, at.epoch), due):
            session.state, report = yield Dispatch(fitting, pool, session.state, work, np.float32(at.plateau.rate))
            if not report.finite:
                raise session.diverged()
            at.epoch_loss += float(report.loss)
            if report.placed is not None:
                record_contexts(session, np.asarray(report.placed)[-work.count :])
            session.spend("training_seconds", time.perf_counter() - max(started, session.paused_until))
            started = time.perf_counter()
            done = (at.epoch + (at.batch + work.count) / len(batches)) / epochs
            session.listener.advanced(at.task, at.epoch, float(np.interp(done, (0, 1), span)))
        entry: dict[str, Any] = {"task": at.task, "stage": stage.name, "epoch": at.epoch, "rate": at.plateau.rate}
        entry |= {"loss": at.epoch_loss / len(batches)} | {
            k: np.asarray(v).tolist() for k, v in report.monitors.items()
        }
        if schedule.kind == "plateau":
            metric = f"valid_{job.problem.objective.metric_name}"
            entry["valid_objective"], entry[metric] = _validate(session, fitting, tasks, stream)
            previous_best, at.plateau = at.plateau.best, schedule.after_epoch(at.plateau, entry["valid_objective"])
            if at.plateau.best != previous_best:
                # The strategy's state goes with the weights, or it would describe those of another epoch.
                session.scratch = kernels.copy(session.state.learner)
        history.append(entry)
        session.listener.epoch_ended(entry, len(history))
        at.epoch, at.batch, at.epoch_loss = at.epoch + 1, 0, 0.0
        session.chance_to_save()
    if session.scratch is not None:
        session.state = session.state._replace(learner=session.scratch)


def _validate(session: Session, fitting: Fitting, tasks: Any, stream: Stream) -> list[float]:
    job = session.job
    batches, clock = _batches(job, tasks, "valid"), job.clock(session.cursor.task, *stream)
    parts = _parts(job, batches, 0, clock)
    sums = [np.asarray(kernels.validate(fitting, pool, session.state.learner, work)) for pool, work in parts]
    means = np.sum(sums, axis=0, dtype=float) / batches[..., WEIGHT].sum()
    if not np.isfinite(means).all():
        raise session.diverged()
    return means.tolist()


def _apply(session: Session, function: Any, stream: Stream, *arguments: Any) -> None:
    job = session.job
    work = Work(job.method, job.tables, job.clock(session.cursor.task, *stream))
    learner = kernels.apply(job.network, Hook.of(function), session.state.learner, work, *arguments)
    session.state = session.state._replace(learner=learner)


def _sweep(session: Session, stage: Sweep, stream: Stream, due: list[int]) -> None:
    job, task = session.job, session.cursor.task
    batches = _batches(job, [task], stage.split, (job.seed, task, *FIRST_FIT, 0), stage.batch_size)
    for pool, work in _dispatches(session, batches[: stage.batches or None], job.clock(task, *stream), due):
        learner = kernels.sweep(job.network, Hook.of(stage.visit), pool, session.state.learner, work)
        session.state = session.state._replace(learner=jax.block_until_ready(learner))


def _average(session: Session, stage: Average, stream: Stream) -> None:
    job, task, learner = session.job, session.cursor.task, session.state.learner
    tasks = range(task + 1) if stage.all_tasks else [task]
    batches = _batches(job, tasks, stage.split, (job.seed, task, *FIRST_FIT, 0), stage.batch_size)[
        : stage.batches or None
    ]
    clock, examples, hook = job.clock(task, *stream, 0), np.float32(batches[..., WEIGHT].sum()), Hook.of(stage.measure)
    session.scratch = kernels.zero_mean(job.network, hook, learner, Work(job.method, job.tables, clock))
    session.resume_scratch(session.scratch)
    for pool, work in _dispatches(session, batches, clock):
        mean = kernels.average(job.network, hook, pool, learner, work, session.scratch, examples, stage.all_tasks)
        session.scratch = jax.block_until_ready(mean)
    _apply(session, stage.use, stream, session.scratch)


def _dispatches(
    session: Session, batches: np.ndarray, clock: Clock, due: Sequence[int] = ()
) -> Iterator[tuple[Pool, Work]]:
    """The rest of a pass. The cursor moves, and the run may be saved, after the caller has handled each part."""
    at = session.cursor
    for stop in [*(mark for mark in due if at.batch < mark < len(batches)), len(batches)]:
        for pool, work in _parts(session.job, batches, at.batch, clock, stop):
            yield pool, work
            at.batch += int(work.count)
            if at.batch < len(batches):
                if at.batch == stop:
                    evaluate_now(session, stop)
                session.chance_to_save()


def _parts(
    job: Job, batches: np.ndarray, first: int, clock: Clock, stop: int | None = None
) -> Iterator[tuple[Pool, Work]]:
    usual = job.devices.padded(job.problem.batch_size)
    most = max(1, steps_per_dispatch(job.network) * usual // batches.shape[1])
    for pool, part, count in job.feed.parts(batches[first:stop], most):
        yield pool, Work(job.method, job.tables, clock, part, *map(np.int32, (count, first, len(batches))))
        first += count


def _batches(job: Job, tasks: Any, split: str, shuffle: tuple[int, ...] | None = None, size: int = 0) -> np.ndarray:
    size, arriving = size or job.problem.batch_size, job.stream and split == "train"
    examples = {task: getattr(job.tasks[task], "arriving" if arriving else split) for task in tasks}
    return index_batches(examples, size, job.devices.padded(size), None if arriving else shuffle)
