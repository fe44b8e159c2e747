"""What is measured before, during and after each task."""

import hashlib
import sys
from typing import Any

import jax
import numpy as np

from cl_jax import ops
from cl_jax.core.objectives import CLASSIFICATION
from cl_jax.core.values import Learner
from cl_jax.experiment.accuracy import deploy, evaluate
from cl_jax.experiment.diagnostics import diagnose, inspect, measure_activity
from cl_jax.experiment.job import Job
from cl_jax.training.state import TrainerState

Record = dict[str, Any]  # It holds only what JSON can store. Most of its lists have an entry for each task.


def record_before_task(record: Record, job: Job, state: TrainerState, task: int) -> None:
    """Measure what the forward transfer needs: the task's accuracy with no training, and with that of earlier tasks."""
    if job.config.data.test_every > 1:
        skip_forward_transfer(record, task)
        return
    untrained = record.setdefault("untrained_accuracy", [])
    if len(untrained) < job.capacity:
        untrained_state = job.untrained()
        for later in range(len(untrained), job.capacity):
            untrained.append(_accuracy_on(job, untrained_state, later))

    before = record.setdefault("accuracy_before", [])
    if len(before) != task:  # A run that resumes within the task has measured it already.
        return
    if task == 0:
        before.append(untrained[0])
    else:
        before.append(_accuracy_on(job, _deployed(job, state, task - 1), task))


def skip_forward_transfer(record: Record, task: int) -> None:
    """Leave a task's places empty that `record_before_task` would fill."""
    _padded(record, "untrained_accuracy", task + 1)
    _padded(record, "accuracy_before", task + 1)


def record_steps(record: Record, task: int, summed_accuracy: float, steps: int) -> None:
    """Add a chunk's batches to the task's running mean of the accuracy before each step."""
    means = _padded(record, "online_accuracy", task + 1)
    counts = _padded(record, "online_batches", task + 1)
    mean = means[task] or 0.0
    count = counts[task] or 0
    means[task] = (mean * count + summed_accuracy) / (count + steps)
    counts[task] = count + steps


def record_task(record: Record, job: Job, state: TrainerState, task: int) -> None:
    """Test the network that has just learned a task."""
    state = _deployed(job, state, task)
    first_tested = 0 if job.tests_all_after(task) else task
    tested = range(first_tested, task + 1)
    record.pop("calibration", None)  # That of a shorter sequence does not hold for this model.
    _record_figures(record, job, evaluate(job, job.method, state, task, tested), tested)
    for name, method in job.method.readouts(job.problem).items():
        readout = record.setdefault("readouts", {}).setdefault(name, {})
        _record_figures(readout, job, evaluate(job, method, state, task, tested), tested)

    for key, value in _plasticity_signs(job, state, task).items():
        _padded(record, key, task + 1)[task] = None if value is None else float(f"{value:.4g}")
    _padded(record, "online_accuracy", task + 1)
    _padded(record, "online_batches", task + 1)
    if task + 1 == len(job.tasks):
        _record_final_model(record, job, state)


def record_memory(record: Record, learned: Any) -> None:
    """Add the size of what was `learned`, and the process's peak memory, to the costs."""
    cost = record["cost"]
    cost["state_bytes"] = sum(leaf.nbytes for leaf in jax.tree.leaves(learned))
    cost["peak_process_bytes"] = max(cost.get("peak_process_bytes", 0), _peak_memory())


def _record_figures(record: Record, job: Job, figures: dict[str, Any], tested: range) -> None:
    """Append a row to each matrix of scores. Of any other figure, only that of the latest full test is kept."""
    task = tested[-1]
    untested = [None] * tested.start
    for key in ("accuracy", "error"):
        if key in figures:
            record.setdefault(key, []).append(untested + figures.pop(key))
    for name, _ in job.metrics:
        # A metric that is new to the run has no earlier rows.
        rows = _padded(record.setdefault("metrics", {}), name, task)
        rows.append(untested + figures.pop(f"metrics.{name}"))
    if "task_confusion" in figures:
        identified = None if untested else float(np.diagonal(figures["task_confusion"]).mean())
        record.setdefault("task_identification", []).append(identified)
    if not untested:
        record.update(figures)


def _plasticity_signs(job: Job, state: TrainerState, task: int) -> dict[str, Any]:
    """Return the signs of lost plasticity. A method that takes no steps has none to measure."""
    signs: dict[str, Any] = {"dormant_share": None, "effective_rank": None, "weight_size": None}
    if not any(stage.epochs for stage in job.stages(task)):
        return signs
    activity = measure_activity(job, state, task)
    if activity.magnitudes:
        signs["dormant_share"] = ops.dormant_share(activity.magnitudes)
    if np.isfinite(activity.features).all():
        signs["effective_rank"] = ops.effective_rank(activity.features)
    # A method's own architecture holds untrained weights for the tasks to come, which would count in the mean.
    if job.network.model == job.trainer.model:
        signs["weight_size"] = ops.weight_size(jax.tree.map(np.asarray, state.learner.shared))
    return signs


def _record_final_model(record: Record, job: Job, state: TrainerState) -> None:
    tasks = range(len(job.tasks))
    record["validation_accuracy"] = None
    if job.has_validation:
        accuracies = evaluate(job, job.method, state, tasks[-1], tasks, "valid")["accuracy"]
        record["validation_accuracy"] = float(np.mean(accuracies))
    record["params_sha256"] = _digest(state.learner)
    record["parameters"] = _count_parameters(job, state.learner)
    record["diagnostics"] = diagnose(job, state)
    if job.problem.objective == CLASSIFICATION:
        record.update(inspect(job, state))


def _padded(record: Record, key: str, tasks: int) -> list[Any]:
    """Return the record's list, with a place for so many tasks. What was not measured stays None."""
    values = record.setdefault(key, [])
    values += [None] * (tasks - len(values))
    return values


def _deployed(job: Job, state: TrainerState, task: int) -> TrainerState:
    return deploy(job.network, job.devices, job.method, job.after(state, task))


def _accuracy_on(job: Job, state: TrainerState, task: int) -> float | None:
    return evaluate(job, job.method, state, task, [task])["accuracy"][0]


def _digest(learner: Learner) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(learner.trained()):
        digest.update(np.asarray(leaf).tobytes())
    return digest.hexdigest()


def _count_parameters(job: Job, learner: Learner) -> int:
    """Count the parameters, without the padding that gives all heads one width."""
    units = [unit for task in job.tasks for unit in task.outputs]
    outputs = len(set(units)) if learner.heads is None else len(units)
    body = sum(leaf.size for leaf in jax.tree.leaves(learner.shared["body"]))
    return body + outputs * (job.network.features + 1) + job.method.extra_parameters(learner, job.problem)


def _peak_memory() -> int:
    """Return the most bytes that this process has held, or 0 where the system does not tell."""
    if sys.platform == "win32":
        return 0
    import resource

    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
