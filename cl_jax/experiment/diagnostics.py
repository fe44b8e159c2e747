"""What a trained network does on each task: its units' activity, its calibration, confusions and worst mistakes."""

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
from cl_jax.experiment.batches import index_batches
from cl_jax.experiment.compiled import jit_lightly
from cl_jax.experiment.job import Job
from cl_jax.ops.calibration import SHARPNESSES, platt_fit, right_and_wrong, sharpened
from cl_jax.ops.plasticity import mean_magnitudes
from cl_jax.training.device_data import WEIGHT, DeviceData, Pool
from cl_jax.training.network import Network
from cl_jax.training.predicting import predict_context, serve
from cl_jax.training.state import TrainerState

PROBED_EXAMPLES = 256  # The units' activity is measured on so many of a task's test examples.
ACCEPTED = 0.95  # This share of the known inputs has a novelty below the threshold.
MISTAKES = 24  # So many of the most confident mistakes are kept.


class Activity(NamedTuple):
    """What some examples showed of the network. The lists have an entry for each activation site."""

    shares_active: list[jax.Array]
    magnitudes: list[jax.Array]  # These are the units' mean absolute activations.
    features: jax.Array  # Those of padding are 0.
    description: dict[str, Any]  # This is what the method's `describe` returned.


def diagnose(job: Job, state: TrainerState) -> dict[str, Any]:
    """Return the method's own diagnostics and the units' activity, each with one entry for each task."""
    shares_by_task = []
    descriptions = []
    for task in range(len(job.tasks)):
        activity = measure_activity(job, state, task)
        shares_by_task.append(activity.shares_active)
        descriptions.append(activity.description)

    diagnostics = {}
    withheld = _withheld_pictures(job)
    for key in descriptions[0]:
        if key not in withheld:
            diagnostics[key] = [_rounded(description[key]) for description in descriptions]
    sites = [np.stack(site) for site in zip(*shares_by_task, strict=True)]  # Each is `[tasks, units]`.
    if sites:
        diagnostics["share_active"] = _rounded(np.stack([site.mean(axis=1) for site in sites], axis=1))
        diagnostics["overlap"] = _rounded(np.mean([overlap(site) for site in sites], axis=0))
    return diagnostics


def measure_activity(job: Job, state: TrainerState, task: int) -> Activity:
    """Return the means over the task's first test batches, all their features, and the first one's description."""
    size = job.problem.batch_size
    batches = index_batches({task: job.tasks[task].test}, size, size)[: max(1, PROBED_EXAMPLES // size)]
    weights = batches[..., WEIGHT].sum(axis=1)
    by_batch = []
    for part in job.feed.parts(batches, 1):
        by_batch.append(_activity(job.network, job.method, part.pool, job.data, state, part.batches[0]))

    def mean(trees: list[Any]) -> Any:
        return jax.tree.map(lambda *arrays: np.average(arrays, axis=0, weights=weights), *trees)

    shares_active = mean([activity.shares_active for activity in by_batch])
    magnitudes = mean([activity.magnitudes for activity in by_batch])
    features: Any = np.concatenate([activity.features for activity in by_batch])
    return Activity(shares_active, magnitudes, features, by_batch[0].description)


def overlap(activity: np.ndarray) -> np.ndarray:
    """Compare activity rates `[tasks, units]` pair by pair. Equal use gives 1, and no shared unit gives 0.

    This is the weighted Jaccard index: the sum of the smaller rates over the sum of the larger.
    """
    rows = []
    for rates in activity:
        smaller = np.minimum(rates, activity).sum(axis=1)
        larger = np.maximum(rates, activity).sum(axis=1)
        rows.append(smaller / larger.clip(1e-9))
    return np.array(rows)


@partial(jit_lightly, static_argnums=0)
def _activity(
    network: Network, method: Combination, pool: Pool, data: DeviceData, state: TrainerState, index: jax.Array
) -> Activity:
    batch = data.batch(pool, index, mixed=False)
    ctx = predict_context(network, method, state)
    outputs = ctx.forward(batch)
    shares = [batch.mean(abs(site) > 1e-6).ravel() for site in outputs.activations]
    magnitudes = [mean_magnitudes(batch.mean(abs(site))) for site in outputs.activations]
    description = method.describe(state.learner, batch, outputs, ctx)
    return data.devices.replicate(Activity(shares, magnitudes, outputs.features * batch.weight[:, None], description))


def _withheld_pictures(job: Job) -> set[str]:
    """Return the diagnostics that would show one of the user's own examples, unless they have asked to see those."""
    if not job.config.data.sources or job.config.data.show_examples:
        return set()
    keys: set[str] = set()
    for part in job.method.of_kind(Reporter):
        for chart in part.charts:
            if chart.kind == "maps":
                keys.update(chart.values)
    return keys


def _rounded(values: Any) -> Any:
    return np.nan_to_num(np.asarray(values, float)).round(4).tolist()


def inspect(job: Job, state: TrainerState) -> dict[str, Any]:
    """Return the calibration of a model of classes, and how it does on each class."""
    findings = {}
    sharpness = 1.0
    if job.has_validation:
        findings["calibration"] = _calibration(job, state)
        sharpness = findings["calibration"]["sharpness"]
    tested = [_answers(job, state, task, "test", sharpness) for task in range(len(job.tasks))]
    findings["classes"] = _classes(job, tested)
    return findings


def _calibrates(job: Job) -> bool:
    return job.config.data.calibrate and not job.method.of_kind(ScoringHead)


def _calibration(job: Job, state: TrainerState) -> dict[str, Any]:
    """Return the sharpness of the probabilities and the threshold for unknown inputs, from the validation examples."""
    sharpness = 1.0
    validated = [_answers(job, state, task, "valid", 1.0) for task in range(len(job.tasks))]
    novelties = np.concatenate([answers["novelty"] for answers in validated])
    if _calibrates(job):
        means = sum(answers["fit"] for answers in validated) / len(novelties)
        sharpness = float(SHARPNESSES[platt_fit(jnp.asarray(means), len(novelties)).argmax()])
    rank = min(math.ceil(ACCEPTED * (len(novelties) + 1)), len(novelties))
    threshold = np.sort(novelties)[rank - 1]
    return {"sharpness": sharpness, "threshold": float(np.nan_to_num(threshold))}


def _answers(job: Job, state: TrainerState, task: int, split: str, sharpness: float) -> dict[str, Any]:
    """Return what `_serve` finds for each example of a task. Of `fit`, which is large, only the sum is kept."""
    size = job.problem.batch_size * lanes_per_dispatch(job.network)
    batches = index_batches({task: getattr(job.tasks[task], split)}, size, job.devices.padded(size))
    by_batch = []
    fit = 0
    for part in job.feed.parts(batches, 1):
        index = part.batches[0]
        padded = _serve(job.network, split, _calibrates(job), sharpness, job.method, part.pool, job.data, state, index)
        answers = {key: np.asarray(values)[index[:, WEIGHT] > 0] for key, values in padded.items()}
        if "fit" in answers:
            fit += answers.pop("fit").sum(axis=0)
        by_batch.append(answers)
    joined = {key: np.concatenate([answers[key] for answers in by_batch]) for key in by_batch[0]}
    return joined | {"fit": fit}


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
    """Predict a batch as a user would. A validation batch also gives what the calibration needs."""
    batch = data.batch(pool, data.devices.shard(index), mixed=False)
    task = batch.task if network.problem.scenario == "task" else None
    logits, _, novelty = serve(network, method, state, batch.inputs, task, network.problem.tasks)
    answers = {"unit": logits.argmax(axis=1), "confidence": jax.nn.softmax(sharpened(logits, sharpness)).max(axis=1)}
    if split == "valid":
        answers["novelty"] = novelty
    if split == "valid" and calibrates:
        is_allowed = logits > jnp.finfo(logits.dtype).min
        label_is_allowed = is_allowed[jnp.arange(len(logits)), batch.labels, None]
        answers["fit"] = right_and_wrong(logits, batch.labels, is_allowed & label_is_allowed)
    return data.devices.replicate(answers)


def _classes(job: Job, tested: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the classes' names, the worst mistakes, and the confusions as `[true, predicted, count]`."""
    names = list(dict.fromkeys(name for task in job.tasks for name in task.classes))
    class_ids = job.host_data.class_ids
    ids_in_any_task = class_ids.max(axis=0)
    confusions: Counter[tuple[int, int]] = Counter()
    mistakes: list[dict[str, Any]] = []
    for number, answers in enumerate(tested):
        ids = np.where(class_ids[number] < 0, ids_in_any_task, class_ids[number])
        true = ids[job.tasks[number].test.labels]
        predicted = ids[answers["unit"]]
        confidence = np.nan_to_num(answers["confidence"])
        confusions.update(zip(true.tolist(), predicted.tolist(), strict=True))
        wrong = np.flatnonzero(true != predicted)
        most_confident = wrong[np.argsort(-confidence[wrong], kind="stable")[:MISTAKES]]
        for row in most_confident.tolist():
            mistake = {
                "task": number,
                "example": row,
                "true": names[true[row]],
                "predicted": names[predicted[row]],
                "confidence": float(confidence[row]),
            }
            mistakes.append(mistake)
    mistakes.sort(key=lambda mistake: -mistake["confidence"])
    return {
        "names": names,
        "confusions": [[*pair, count] for pair, count in sorted(confusions.items())],
        "mistakes": mistakes[:MISTAKES],
    }
