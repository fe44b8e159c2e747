"""What the trained network's units do on each task, from the first test batches."""

from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.core.extensions import Reporter
from cl_jax.experiment.compiled import jit_lightly
from cl_jax.experiment.job.batches import WEIGHT, DeviceData, Pool, index_batches
from cl_jax.experiment.job.job import Job
from cl_jax.ops.plasticity import mean_magnitudes
from cl_jax.training.network import Network
from cl_jax.training.predicting import predict_context
from cl_jax.training.state import TrainerState

PROBED_EXAMPLES = 256


class Activity(NamedTuple):
    """What one batch showed. The lists have an entry for each activation site."""

    shares_active: list[jax.Array]
    magnitudes: list[jax.Array]  # These are the units' mean absolute activations.
    features: jax.Array  # They are 0 for padding.
    description: dict[str, Any]


@partial(jit_lightly, static_argnums=0)
def _activity(
    network: Network, method: Combination, pool: Pool, data: DeviceData, state: TrainerState, index: jax.Array
) -> Activity:
    batch, ctx = data.batch(pool, index, mixed=False), predict_context(network, method, state)
    outputs = ctx.forward(batch)
    shares = [batch.mean(abs(h) > 1e-6).ravel() for h in outputs.activations]
    magnitudes = [mean_magnitudes(batch.mean(abs(h))) for h in outputs.activations]
    description = method.describe(state.learner, batch, outputs, ctx)
    return data.devices.replicate(Activity(shares, magnitudes, outputs.features * batch.weight[:, None], description))


def measure_activity(job: Job, state: TrainerState, task: int) -> Activity:
    """Return the means over the task's first test batches, all their features, and the first one's description."""
    size = job.problem.batch_size
    batches = index_batches({task: job.tasks[task].test}, size, size)[: max(1, PROBED_EXAMPLES // size)]
    parts, weights = job.feed.parts(batches, 1), batches[..., WEIGHT].sum(axis=1)
    measured = [_activity(job.network, job.method, pool, job.data, state, part[0]) for pool, part, _ in parts]
    means = jax.tree.map(lambda *each: np.average(each, axis=0, weights=weights), *(one[:2] for one in measured))
    features: Any = np.concatenate([one.features for one in measured])
    return Activity(means[0], means[1], features, measured[0].description)


def diagnose(job: Job, state: TrainerState) -> dict[str, Any]:
    """Return each diagnostic as a list with one entry for each task."""
    measured = (measure_activity(job, state, task) for task in range(len(job.tasks)))
    activities, descriptions = zip(*((one.shares_active, one.description) for one in measured), strict=True)
    withheld = _withheld_pictures(job)
    keys = [key for key in descriptions[0] if key not in withheld]
    found = {key: [_rounded(description[key]) for description in descriptions] for key in keys}
    if activities[0]:
        by_site = [np.stack(site) for site in zip(*activities, strict=True)]
        found["share_active"] = _rounded(np.stack([site.mean(axis=1) for site in by_site], axis=1))
        found["overlap"] = _rounded(np.mean([overlap(site) for site in by_site], axis=0))
    return found


def _withheld_pictures(job: Job) -> set[str]:
    """Return the diagnostics that would show one of the user's own examples, unless they have asked to see those."""
    if not job.config.data.sources or job.config.data.show_examples:
        return set()
    charts = [chart for part in job.method.of_kind(Reporter) for chart in part.charts]
    return {key for chart in charts if chart.kind == "maps" for key in chart.values}


def overlap(activity: np.ndarray) -> np.ndarray:
    """Compare activity rates `[tasks, units]` pair by pair. Equal use gives 1, and no shared unit gives 0.

    This is the weighted Jaccard index: the sum of the smaller rates over the sum of the larger.
    """
    return np.array(
        [np.minimum(one, activity).sum(1) / np.maximum(one, activity).sum(1).clip(1e-9) for one in activity]
    )


def _rounded(values: Any) -> Any:
    return np.nan_to_num(np.asarray(values, float)).round(4).tolist()
