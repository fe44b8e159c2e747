"""A stream's own schedule of evaluation: at fixed intervals, on the classes that have arrived (Koh et al., 2022)."""

import time

import numpy as np

from cl_jax.data.tasks.curriculum import Examples
from cl_jax.engine.evaluator import deploy, evaluate_on
from cl_jax.engine.job import Job
from cl_jax.engine.session import Session


def due_batches(job: Job, visit: int, task: int) -> list[int]:
    """After how many of this stretch's batches an evaluation is due."""
    assert job.stream
    sizes = [-(-len(own.training.rows) // job.problem.batch_size) for own in job.tasks]
    total, start = job.stream.visits * sum(sizes), visit * sum(sizes) + sum(sizes[:task])
    marks = np.unique(np.ceil(np.linspace(0, total, job.stream.evaluations + 1)).astype(int)) - start
    return marks[(marks > 0) & (marks <= sizes[task])].tolist()


def evaluate_now(session: Session, batches: int) -> None:
    """With so many batches of the cursor's stretch learned."""
    job, at, started = session.job, session.cursor, time.perf_counter()
    assert job.stream
    passed = [task.training for task in job.tasks[: at.task]]
    passed.append(Examples(*(column[: batches * job.problem.batch_size] for column in job.tasks[at.task].training)))
    units = np.concatenate([task.outputs for task in job.tasks] if at.visit else [own.units for own in passed])
    arrived = np.isin(np.arange(job.problem.outputs), units) | (job.tasks[0].test.labels.ndim > 1)
    # A shared output does not tell a domain's tasks apart, so those count from their own stretch on.
    tasks = job.tasks if at.visit or job.problem.scenario == "class" else job.tasks[: at.task + 1]
    tests = [Examples(*(column[arrived[task.test.units]] for column in task.test)) for task in tasks]
    if not (available := sum(len(test.rows) for test in tests)):
        return
    share = min(1, job.stream.examples / available)
    samples = [Examples(*(column[: int(np.ceil(share * len(column)))] for column in test)) for test in tests]
    counts = {number: len(sample.rows) for number, sample in enumerate(samples) if len(sample.rows)}
    clock = job.clock(at.task)._replace(classes=job.only(arrived))
    learner = deploy(job.network, job.method, job.tables, session.state.learner, clock)
    scores = evaluate_on(job, job.method, learner, clock, {number: samples[number] for number in counts})["accuracy"]
    seen = _examples_passed(session, batches)
    entry = {"examples": seen, "accuracy": float(np.average(np.array(scores, float), weights=[*counts.values()]))}
    session.record.setdefault("anytime", []).append(entry)
    session.spend("evaluation_seconds", time.perf_counter() - started)


def record_contexts(session: Session, chosen: np.ndarray) -> None:
    """For the batches from the cursor on. Only a change of the true task or of the chosen context makes an entry."""
    at, changes = session.cursor, session.record.setdefault("context_changes", [])
    for batch, context in enumerate(chosen.tolist(), at.batch):
        if not changes or (changes[-1]["task"], changes[-1]["context"]) != (at.task, context):
            changes.append({"examples": _examples_passed(session, batch), "task": at.task, "context": context})
    session.record["contexts"] = len({change["context"] for change in changes})


def _examples_passed(session: Session, batches: int) -> int:
    job, at = session.job, session.cursor
    sizes = [len(task.training.rows) for task in job.tasks]
    return at.visit * sum(sizes) + sum(sizes[: at.task]) + min(batches * job.problem.batch_size, sizes[at.task])
