"""The finished classifier, example by example as a user meets it: its confusions, its temperature and its threshold."""

import math
from collections import Counter
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.core.extensions import ScoringHead
from cl_jax.experiment.evaluation.accuracy import lanes_per_dispatch
from cl_jax.experiment.job.batches import WEIGHT, DeviceData, Pool, index_batches
from cl_jax.experiment.job.job import Job
from cl_jax.ops.calibration import SHARPNESSES, platt_fit, right_and_wrong, sharpened
from cl_jax.training.network import Network
from cl_jax.training.predicting import serve
from cl_jax.training.state import TrainerState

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
