"""Whether the network still learns: its online accuracy, and the signs that go with a decline, for each task."""

import jax
import numpy as np

from cl_jax import ops
from cl_jax.experiment.evaluation.diagnostics import measure_activity
from cl_jax.experiment.job.session import Session, padded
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
