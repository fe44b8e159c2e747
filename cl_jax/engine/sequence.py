"""Task after task: train, evaluate, and record."""

import hashlib
import math
import sys
import time
from typing import Any

import jax
import numpy as np

from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.values import Learner
from cl_jax.engine.anytime import due_batches, evaluate_now
from cl_jax.engine.diagnostics import diagnose
from cl_jax.engine.evaluator import deploy, evaluate
from cl_jax.engine.inspection import inspect
from cl_jax.engine.job import Job
from cl_jax.engine.scheduler import Training, learn_task
from cl_jax.engine.session import Cursor, Session


def learn_sequence(session: Session) -> Training:
    """Fills `session.record`, from wherever a checkpoint left it."""
    count, record = len(session.job.tasks), session.record
    untrained, before = record.setdefault("untrained_accuracy", []), record.setdefault("accuracy_before", [])
    while (task := session.cursor.task) < count:
        session.make_room(task)
        job = session.job
        if job.test_every > 1 or job.stream:  # no forward transfer: a stream has no moment before a task
            for row in (untrained, before):
                row += [None] * (task + 1 - len(row))
        elif unmeasured := range(len(untrained), job.problem.tasks):
            learner = session.untrained().learner
            untrained += [_accuracy_on(job, learner, later) for later in unmeasured]
            del learner
        if len(before) == task:
            before.append(_accuracy_on(job, _deployed(session, task - 1), task) if task else untrained[0])
        yield from learn_task(session)
        visit = session.cursor.visit
        if job.stream:
            if (batches := math.ceil(len(job.tasks[task].training.rows) / job.problem.batch_size)) in due_batches(
                job, visit, task
            ):
                evaluate_now(session, batches)
            if visit + 1 < job.stream.visits:  # only the last visit is recorded
                session.cursor = Cursor((task + 1) % count, visit=visit + (task + 1) // count)
                session.chance_to_save()
                continue
        _record_task(session, task)
        session.cursor = Cursor(task + 1, visit=visit)
        if not job.tests_all_after(task):
            session.listener.task_ended(task, record["accuracy"][-1])
            session.chance_to_save()
            continue
        session.save(serves=True)
        session.listener.task_ended(task, record["accuracy"][-1])
        if task + 1 < count:
            session.stop_if_asked()


def learn_prefix(session: Session, last: int) -> Training:
    """For joint training, which carries nothing from task to task: only the step that ends with task `last`."""
    session.cursor.task = last
    session.make_room(last)
    yield from learn_task(session)
    job = session.job
    session.record["accuracy"] = evaluate(job, job.method, session.state.learner, last, range(last + 1))["accuracy"]
    session.listener.task_ended(last, session.record["accuracy"])


def _record_task(session: Session, task: int) -> None:
    job, record, started = session.job, session.record, time.perf_counter()
    learner, seen = _deployed(session, task), range(0 if job.tests_all_after(task) else task, task + 1)
    untested = [None] * seen.start
    record.pop("calibration", None)  # that of a shorter sequence does not hold for this model
    for name, method in {"": job.method, **job.method.readouts(job.network.problem)}.items():
        figures = evaluate(job, method, learner, task, seen)
        entry = record.setdefault("readouts", {}).setdefault(name, {}) if name else record
        for key in sorted(figures.keys() & {"accuracy", "error"}):
            entry.setdefault(key, []).append(untested + figures.pop(key))
        for key, _ in job.metrics:  # one that is new to the run has no earlier rows
            rows = entry.setdefault("metrics", {}).setdefault(key, [])
            rows += [*[None] * (task - len(rows)), untested + figures.pop(f"metrics.{key}")]
        if "task_confusion" in figures:
            identified = None if untested else float(np.diagonal(figures["task_confusion"]).mean())
            entry.setdefault("task_identification", []).append(identified)
        entry |= {} if untested else figures
    if task + 1 == len(job.tasks):
        validated = evaluate(job, job.method, learner, task, seen, "valid") if job.has_validation else None
        record["validation_accuracy"] = validated and float(np.mean(validated["accuracy"]))
        record["params_sha256"], record["parameters"] = _digest(learner), _count_parameters(job, learner)
        record["diagnostics"] = diagnose(job, learner)
        if job.problem.objective == CLASSIFICATION:
            record |= inspect(job, learner)
    session.spend("evaluation_seconds", time.perf_counter() - started)
    cost = record["cost"]
    cost["state_bytes"] = sum(leaf.nbytes for leaf in jax.tree.leaves(session.state))
    cost["peak_process_bytes"] = max(cost.get("peak_process_bytes", 0), _peak_memory())


def _deployed(session: Session, task: int) -> Learner:
    job = session.job
    return deploy(job.network, job.method, job.tables, session.state.learner, job.clock(task))


def _accuracy_on(job: Job, learner: Learner, task: int) -> Any:
    return evaluate(job, job.method, learner, task, [task])["accuracy"][0]


def _digest(learner: Learner) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(learner.trained()):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _count_parameters(job: Job, learner: Learner) -> int:
    """Without the padding that gives all heads one width."""
    units = [(number, unit) for number, task in enumerate(job.tasks) for unit in task.outputs]
    outputs = len(units) if learner.heads is not None else len({unit for _, unit in units})
    body = sum(leaf.size for leaf in jax.tree.leaves(learner.shared["body"]))
    return body + outputs * (job.network.features + 1) + job.method.extra_parameters(learner, job.network.problem)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
