"""Whether the network still learns: its online accuracy, and the signs that go with a decline, for each task."""

from typing import Any

import jax
import numpy as np

from cl_jax import ops
from cl_jax.experiment.evaluation.diagnostics import probe_task
from cl_jax.experiment.job.session import Session
from cl_jax.training.state import TrainerState


def record_steps(session: Session, summed_accuracy: float, steps: int) -> None:
    """Add a chunk's batches to the running mean of the cursor's task."""
    task = session.cursor.task
    means, counts = (_through(session.record, key, task) for key in ("online_accuracy", "online_batches"))
    mean, count = means[task] or 0.0, counts[task] or 0
    means[task], counts[task] = (mean * count + summed_accuracy) / (count + steps), count + steps


def record_signs(session: Session, state: TrainerState, task: int) -> None:
    """Measure the network that has just learned the task. A method that takes no steps has nothing to measure."""
    job, signs = session.job, dict.fromkeys(("dormant_share", "effective_rank", "weight_size"))
    if any(stage.epochs for stage in job.stages(task)):
        probe = probe_task(job, state, task)
        signs["dormant_share"] = ops.dormant_share(probe.magnitudes) if probe.magnitudes else None
        signs["effective_rank"] = ops.effective_rank(probe.features) if np.isfinite(probe.features).all() else None
        signs["weight_size"] = ops.weight_size(jax.tree.map(np.asarray, state.learner.shared))
    for key, value in signs.items():
        _through(session.record, key, task)[task] = None if value is None else float(f"{value:.4g}")
    for key in ("online_accuracy", "online_batches"):
        _through(session.record, key, task)


def _through(record: dict[str, Any], key: str, task: int) -> list[Any]:
    """Return the record's list, with a place for each task so far. What was not measured stays None."""
    values = record.setdefault(key, [])
    values += [None] * (task + 1 - len(values))
    return values
