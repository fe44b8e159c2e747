"""What is measured before, during and after each task."""

import hashlib
import sys
import time
from typing import Any

import jax
import numpy as np

from cl_jax import ops
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.values import Learner
from cl_jax.experiment.accuracy import deploy, evaluate
from cl_jax.experiment.diagnostics import diagnose, inspect, measure_activity
from cl_jax.experiment.job import Job
from cl_jax.experiment.session import Session, padded
from cl_jax.training.state import TrainerState


def record_steps(session: Session, summed_accuracy: float, steps: int) -> None:
    """Add a chunk's batches to the running mean of the cursor's task."""
    task = session.cursor.task
    means, counts = (padded(session.record, key, task + 1) for key in ("online_accuracy", "online_batches"))
    mean, count = means[task] or 0.0, counts[task] or 0
    means[task], counts[task] = (mean * count + summed_accuracy) / (count + steps), count + steps


def record_signs(session: Session, state: TrainerState, task: int) -> None:
    """Measure the network that has just learned the task. A method that takes no steps has nothing to measure."""
    job, signs = session.job, dict.fromkeys(("dormant_share", "effective_rank", "weight_size"))
    if any(stage.epochs for stage in job.stages(task)):
        activity = measure_activity(job, state, task)
        signs["dormant_share"] = ops.dormant_share(activity.magnitudes) if activity.magnitudes else None
        if np.isfinite(activity.features).all():
            signs["effective_rank"] = ops.effective_rank(activity.features)
        # A method's own architecture holds untrained weights for the tasks to come, which would count in the mean.
        if job.network.model == job.trainer.model:
            signs["weight_size"] = ops.weight_size(jax.tree.map(np.asarray, state.learner.shared))
    for key, value in signs.items():
        padded(session.record, key, task + 1)[task] = None if value is None else float(f"{value:.4g}")
    for key in ("online_accuracy", "online_batches"):
        padded(session.record, key, task + 1)


def record_before_task(session: Session, task: int) -> None:
    """Measure what the forward transfer needs. A stream has no moment before a task, and so has none."""
    job, record = session.job, session.record
    untrained, before = record.setdefault("untrained_accuracy", []), record.setdefault("accuracy_before", [])
    if job.config.data.test_every > 1 or job.config.is_stream:
        for key in ("untrained_accuracy", "accuracy_before"):
            padded(record, key, task + 1)
    elif unmeasured := range(len(untrained), job.capacity):
        state = session.untrained()
        untrained += [_accuracy_on(job, state, later) for later in unmeasured]
    if len(before) == task:
        before.append(_accuracy_on(job, _deployed(session, task - 1), task) if task else untrained[0])


def record_task(session: Session, task: int) -> None:
    job, record, started = session.job, session.record, time.perf_counter()
    state, seen = _deployed(session, task), range(0 if job.tests_all_after(task) else task, task + 1)
    untested = [None] * seen.start
    record.pop("calibration", None)  # That of a shorter sequence does not hold for this model.
    for name, method in {"": job.method, **job.method.readouts(job.network.problem)}.items():
        figures = evaluate(job, method, state, task, seen)
        entry = record.setdefault("readouts", {}).setdefault(name, {}) if name else record
        for key in sorted(figures.keys() & {"accuracy", "error"}):
            entry.setdefault(key, []).append(untested + figures.pop(key))
        for key, _ in job.metrics:  # A metric that is new to the run has no earlier rows.
            padded(entry.setdefault("metrics", {}), key, task).append(untested + figures.pop(f"metrics.{key}"))
        if "task_confusion" in figures:
            identified = None if untested else float(np.diagonal(figures["task_confusion"]).mean())
            entry.setdefault("task_identification", []).append(identified)
        entry |= {} if untested else figures
    record_signs(session, state, task)
    if task + 1 == len(job.tasks):
        validated = evaluate(job, job.method, state, task, seen, "valid") if job.has_validation else None
        record["validation_accuracy"] = validated and float(np.mean(validated["accuracy"]))
        record["params_sha256"], record["parameters"] = _digest(state.learner), _count_parameters(job, state.learner)
        record["diagnostics"] = diagnose(job, state)
        if job.problem.objective == CLASSIFICATION:
            record |= inspect(job, state)
    session.spend("evaluation_seconds", time.perf_counter() - started)
    cost = record["cost"]
    cost["state_bytes"] = sum(leaf.nbytes for leaf in jax.tree.leaves(session.learned))
    cost["peak_process_bytes"] = max(cost.get("peak_process_bytes", 0), _peak_memory())


def _deployed(session: Session, task: int) -> TrainerState:
    job = session.job
    return deploy(job.network, job.devices, job.method, job.after(session.state, task))


def _accuracy_on(job: Job, state: TrainerState, task: int) -> Any:
    return evaluate(job, job.method, state, task, [task])["accuracy"][0]


def _digest(learner: Learner) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(learner.trained()):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _count_parameters(job: Job, learner: Learner) -> int:
    """The count leaves out the padding that gives all heads one width."""
    units = [(number, unit) for number, task in enumerate(job.tasks) for unit in task.outputs]
    outputs = len(units) if learner.heads is not None else len({unit for _, unit in units})
    body = sum(leaf.size for leaf in jax.tree.leaves(learner.shared["body"]))
    return body + outputs * (job.network.features + 1) + job.method.extra_parameters(learner, job.network.problem)


def _peak_memory() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
