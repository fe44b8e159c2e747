"""A stream's own schedule of evaluation: at fixed intervals, on the classes that have arrived (Koh et al., 2022)."""

import math
import time

import jax
import numpy as np

from cl_jax.core.stages import Sweep
from cl_jax.data.tasks.curriculum import Examples
from cl_jax.experiment.accuracy import deploy, evaluate_on
from cl_jax.experiment.job import Job
from cl_jax.experiment.session import Session
from cl_jax.training.planning import TaskStage


def arrival_stage(job: Job, stages: list[TaskStage]) -> TaskStage | None:
    """Return the stage in which a stream's examples count as arriving."""
    takers = [stage for stage in stages if stage.epochs and not stage.steps]
    takers += [stage for stage in stages if isinstance(stage.definition, Sweep)]
    return takers[0] if takers and job.config.is_stream else None


def due_batches(job: Job, visit: int, task: int) -> list[int]:
    """Return after how many of this stretch's batches an evaluation is due."""
    sizes = [-(-len(own.training.rows) // job.problem.batch_size) for own in job.tasks]
    total, start = job.config.stream.visits * sum(sizes), visit * sum(sizes) + sum(sizes[:task])
    marks = np.unique(np.ceil(np.linspace(0, total, job.config.stream.evaluations + 1)).astype(int)) - start
    return marks[(marks > 0) & (marks <= sizes[task])].tolist()


def evaluate_at_end(session: Session) -> None:
    job, at = session.job, session.cursor
    batches = math.ceil(len(job.tasks[at.task].training.rows) / job.problem.batch_size)
    if job.config.is_stream and batches in due_batches(job, at.visit, at.task):
        evaluate_now(session, batches)


def evaluate_now(session: Session, batches: int) -> None:
    """Record the accuracy, once so many batches of the cursor's stretch have been learned."""
    job, at, started = session.job, session.cursor, time.perf_counter()
    passed = [task.training for task in job.tasks[: at.task]]
    passed.append(Examples(*(column[: batches * job.problem.batch_size] for column in job.tasks[at.task].training)))
    units = np.concatenate([task.outputs for task in job.tasks] if at.visit else [own.units for own in passed])
    arrived = np.isin(np.arange(job.problem.outputs), units) | (job.tasks[0].test.labels.ndim > 1)
    # A shared output does not tell a domain's tasks apart, so those count from their own stretch on.
    tasks = job.tasks if at.visit or job.problem.scenario == "class" else job.tasks[: at.task + 1]
    tests = [Examples(*(column[arrived[task.test.units]] for column in task.test)) for task in tasks]
    if not (available := sum(len(test.rows) for test in tests)):
        return
    share = min(1, job.config.stream.test_examples / available)
    samples = [Examples(*(column[: int(np.ceil(share * len(column)))] for column in test)) for test in tests]
    counts = {number: len(sample.rows) for number, sample in enumerate(samples) if len(sample.rows)}
    state = deploy(job.network, job.devices, job.method, job.after(session.state, at.task, job.as_one_task(arrived)))
    scores = evaluate_on(job, job.method, state, {number: samples[number] for number in counts})["accuracy"]
    seen = _examples_passed(session, batches)
    entry = {"examples": seen, "accuracy": float(np.average(np.array(scores, float), weights=[*counts.values()]))}
    session.record.setdefault("anytime", []).append(entry)
    session.spend("evaluation_seconds", time.perf_counter() - started)


def record_contexts(session: Session, chosen: jax.Array, batches: int) -> None:
    """Note the contexts of a chunk's batches. Only a change of the true task or of the context makes an entry."""
    if not (session.job.config.is_stream and session.job.method.finds_boundaries):
        return
    at, changes = session.cursor, session.record.setdefault("context_changes", [])
    for batch, context in enumerate(np.asarray(chosen)[-batches:].tolist(), at.batch):
        if not changes or (changes[-1]["task"], changes[-1]["context"]) != (at.task, context):
            changes.append({"examples": _examples_passed(session, batch), "task": at.task, "context": context})
    session.record["contexts"] = len({change["context"] for change in changes})


def _examples_passed(session: Session, batches: int) -> int:
    job, at = session.job, session.cursor
    sizes = [len(task.training.rows) for task in job.tasks]
    return at.visit * sum(sizes) + sum(sizes[: at.task]) + min(batches * job.problem.batch_size, sizes[at.task])
