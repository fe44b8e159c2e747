"""What the trained network's units do on each task, from the first test batches."""

from functools import partial
from typing import Any

import jax
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.experiment.compiled import jit_lightly
from cl_jax.experiment.job.batches import WEIGHT, DeviceData, Pool, index_batches
from cl_jax.experiment.job.job import Job
from cl_jax.training.network import Network
from cl_jax.training.predicting import predict_context
from cl_jax.training.state import TrainerState

PROBED_EXAMPLES = 256


@partial(jit_lightly, static_argnums=0)
def _probe(
    network: Network, method: Combination, pool: Pool, data: DeviceData, state: TrainerState, index: jax.Array
) -> tuple[list[jax.Array], dict[str, Any]]:
    batch, ctx = data.batch(pool, index, mixed=False), predict_context(network, method, state)
    outputs = ctx.forward(batch)
    activity = [batch.mean(abs(h) > 1e-6).ravel() for h in outputs.activations]
    return data.devices.replicate((activity, method.describe(state.learner, batch, outputs, ctx)))


def diagnose(job: Job, state: TrainerState) -> dict[str, Any]:
    """Return each diagnostic as a list with one entry for each task."""
    size = job.problem.batch_size
    activities, descriptions = [], []
    for number, task in enumerate(job.tasks):
        batches = index_batches({number: task.test}, size, size)[: max(1, PROBED_EXAMPLES // size)]
        parts = job.feed.parts(batches, 1)
        probes = [_probe(job.network, job.method, pool, job.data, state, part[0]) for pool, part, _ in parts]
        sites = zip(*(activity for activity, _ in probes), strict=True)
        activities.append([np.average(site, axis=0, weights=batches[..., WEIGHT].sum(axis=1)) for site in sites])
        descriptions.append(probes[0][1])
    found = {key: [_rounded(description[key]) for description in descriptions] for key in descriptions[0]}
    if activities[0]:
        by_site = [np.stack(site) for site in zip(*activities, strict=True)]
        found["share_active"] = _rounded(np.stack([site.mean(axis=1) for site in by_site], axis=1))
        found["overlap"] = _rounded(np.mean([overlap(site) for site in by_site], axis=0))
    return found


def overlap(activity: np.ndarray) -> np.ndarray:
    """Compare activity rates `[tasks, units]` pair by pair. Equal use gives 1, and no shared unit gives 0.

    This is the weighted Jaccard index: the sum of the smaller rates over the sum of the larger.
    """
    return np.array(
        [np.minimum(one, activity).sum(1) / np.maximum(one, activity).sum(1).clip(1e-9) for one in activity]
    )


def _rounded(values: Any) -> Any:
    return np.nan_to_num(np.asarray(values, float)).round(4).tolist()
