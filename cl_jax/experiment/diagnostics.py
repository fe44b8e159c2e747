"""What a trained network does on each task: its units' activity, its confusions and its worst mistakes."""

import math
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.core.extensions import Reporter, ScoringHead
from cl_jax.experiment.accuracy import lanes_per_dispatch
from cl_jax.experiment.batches import WEIGHT, DeviceData, Pool, index_batches
from cl_jax.experiment.compiled import jit_lightly
from cl_jax.experiment.job import Job
from cl_jax.ops.calibration import SHARPNESSES, platt_fit, right_and_wrong, sharpened
from cl_jax.ops.plasticity import mean_magnitudes
from cl_jax.training.network import Network
from cl_jax.training.predicting import predict_context, serve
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


ACCEPTED = 0.95  # This share of the known inputs lies below the threshold.
MISTAKES = 24


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _serve(
    network: Network,
    split: str,
    calibrates: bool,
    sharpness: float,
    method: Combination,
    pool: Pool,
    data: DeviceData,
    state: TrainerState,
    index: jax.Array,
) -> dict[str, jax.Array]:
    batch = data.batch(pool, data.devices.shard(index), mixed=False)
    task = batch.task if network.problem.scenario == "task" else None
    logits, _, novelty = serve(network, method, state, batch.inputs, task, network.problem.tasks)
    found = {"unit": logits.argmax(axis=1), "confidence": jax.nn.softmax(sharpened(logits, sharpness)).max(axis=1)}
    if split == "valid":
        found["novelty"] = novelty
    if split == "valid" and calibrates:
        allowed = logits > jnp.finfo(logits.dtype).min
        found["fit"] = right_and_wrong(
            logits, batch.labels, allowed & allowed[jnp.arange(len(logits)), batch.labels, None]
        )
    return data.devices.replicate(found)


def inspect(job: Job, state: TrainerState) -> dict[str, Any]:
    found = {"calibration": _calibration(job, state)} if job.has_validation else {}
    sharpness = found.get("calibration", {}).get("sharpness", 1.0)
    return found | {"classes": _classes(job, _examples(job, state, "test", sharpness))}


def _calibrates(job: Job) -> bool:
    return job.config.data.calibrate and not job.method.of_kind(ScoringHead)


def _calibration(job: Job, state: TrainerState) -> dict[str, Any]:
    valid, sharpness = _examples(job, state, "valid", 1.0), 1.0
    novelty = np.sort(np.concatenate([task["novelty"] for task in valid]))
    if _calibrates(job):
        means = sum(task["fit"] for task in valid) / len(novelty)
        sharpness = float(SHARPNESSES[platt_fit(jnp.asarray(means), len(novelty)).argmax()])
    threshold = novelty[min(math.ceil(ACCEPTED * (len(novelty) + 1)), len(novelty)) - 1]
    return {"sharpness": sharpness, "threshold": float(np.nan_to_num(threshold))}


def _examples(job: Job, state: TrainerState, split: str, sharpness: float) -> list[dict[str, np.ndarray]]:
    """Return what `_serve` finds for each task. Only the sum of `fit` is held."""
    size = job.problem.batch_size * lanes_per_dispatch(job.network)
    static, tasks = (job.network, split, _calibrates(job), sharpness), []
    for number, task in enumerate(job.tasks):
        parts, fit = [], 0
        for pool, (index,), _ in job.feed.parts(
            index_batches({number: getattr(task, split)}, size, job.devices.padded(size)), 1
        ):
            found = _serve(*static, job.method, pool, job.data, state, index)
            parts.append({key: np.asarray(values)[index[:, WEIGHT] > 0] for key, values in found.items()})
            fit += parts[-1].pop("fit", np.zeros(1)).sum(axis=0)
        tasks.append({key: np.concatenate([part[key] for part in parts]) for key in parts[0]} | {"fit": fit})
    return tasks  # type: ignore[return-value]


def _classes(job: Job, tested: list[dict[str, np.ndarray]]) -> dict[str, Any]:
    """The confusions are `[true, predicted, count]`, by place among the names."""
    names, class_ids = (
        list(dict.fromkeys(name for task in job.tasks for name in task.classes)),
        job.host_data.class_ids,
    )
    confusions, mistakes, anywhere = Counter[tuple[int, int]](), [], class_ids.max(axis=0)
    for number, (task, found) in enumerate(zip(job.tasks, tested, strict=True)):
        ids = np.where(class_ids[number] < 0, anywhere, class_ids[number])
        true, predicted, confidence = ids[task.test.labels], ids[found["unit"]], np.nan_to_num(found["confidence"])
        confusions.update(zip(true.tolist(), predicted.tolist(), strict=True))
        wrong = np.flatnonzero(true != predicted)
        mistakes += [
            {
                "task": number,
                "example": row,
                "true": names[true[row]],
                "predicted": names[predicted[row]],
                "confidence": float(confidence[row]),
            }
            for row in wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]].tolist()
        ]
    worst = sorted(mistakes, key=lambda mistake: -mistake["confidence"])[:MISTAKES]  # type: ignore[operator]
    return {
        "names": names,
        "confusions": [[*pair, count] for pair, count in sorted(confusions.items())],
        "mistakes": worst,
    }
