"""Metrics on many tasks at once: each dispatch maps over lanes that hold one batch of one task each."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.core.objectives import CLASSIFICATION, PerExample
from cl_jax.core.values import Learner
from cl_jax.data.tasks.curriculum import Examples
from cl_jax.experiment.batches import WEIGHT, DeviceData, Pool, index_batches
from cl_jax.experiment.job import Job
from cl_jax.runtime.devices import Devices
from cl_jax.training.network import Network
from cl_jax.training.predicting import deployed, predict_context
from cl_jax.training.state import TrainerState

ON_CPU, ON_ACCELERATOR = (256, 2**21), (2048, 2**25)  # These are a dispatch's most examples and activations.


@partial(jax.jit, static_argnums=(0, 1))
def _deploy(network: Network, devices: Devices, method: Combination, state: TrainerState) -> Learner | None:
    learner = deployed(network, method, state).learner
    unchanged = [*map(id, jax.tree.leaves(learner))] == [*map(id, jax.tree.leaves(state.learner))]
    return None if unchanged else devices.replicate(learner)


def deploy(network: Network, devices: Devices, method: Combination, state: TrainerState) -> TrainerState:
    """Return the state that predicts. For most methods it has the same learner, which is not copied."""
    return state._replace(learner=_deploy(network, devices, method, state) or state.learner)


@partial(jax.jit, static_argnums=(0, 1))
def count_hits(
    network: Network,
    metrics: tuple[tuple[str, PerExample], ...],
    method: Combination,
    pool: Pool,
    data: DeviceData,
    state: TrainerState,
    lanes: jax.Array,
) -> dict[str, jax.Array]:
    """Return for each lane the sum of each metric and, where the method infers the task, how often it chose each."""
    ctx, objective = predict_context(network, method, state), network.problem.objective

    def lane(index: jax.Array) -> dict[str, jax.Array]:
        batch = data.batch(pool, index, mixed=False)
        outputs = ctx.forward(batch)
        values, targets = (
            data.in_own_units(outputs.logits, outputs.task),
            data.in_own_units(batch.labels, batch.task),
        )
        scores = {f"metrics.{name}": metric(values, targets) for name, metric in metrics}
        scores[objective.metric_name] = objective.metric(values, targets)  # type: ignore[misc]
        if objective == CLASSIFICATION and state.learner.heads is not None:
            # Another task's head is right only if it names the same class.
            named = data.class_ids[outputs.task, values.argmax(-1)]
            scores["accuracy"] = named == data.class_ids[batch.task, targets]
        counts = {name: jnp.sum(jnp.where(batch.weight > 0, score, 0), dtype=float) for name, score in scores.items()}
        if outputs.layer_tasks is not None:
            counts["layer_identification"] = jnp.sum(batch.weight * (outputs.layer_tasks == batch.task), axis=1)
        if outputs.task.ndim:
            counts["task_confusion"] = jnp.zeros(network.problem.tasks).at[outputs.task].add(batch.weight)
        return counts

    return data.devices.replicate(jax.vmap(lane)(data.devices.shard(lanes, axis=1)))


def lanes_per_dispatch(network: Network) -> int:
    """A dispatch should fill the device, but stay within a CPU's cache and near a training step's memory."""
    examples, activations = ON_CPU if jax.default_backend() == "cpu" else ON_ACCELERATOR
    return max(1, min(examples, activations // network.activations) // network.problem.batch_size)


def evaluate(
    job: Job, method: Combination, state: TrainerState, seen: int, tasks: Any, split: str = "test"
) -> dict[str, Any]:
    """`seen` is the last task that counts as seen."""
    examples = {task: getattr(job.tasks[task], split) for task in tasks}
    return evaluate_on(job, method, job.after(state, seen), examples)


def evaluate_on(job: Job, method: Combination, state: TrainerState, examples: dict[int, Examples]) -> dict[str, Any]:
    """Return each figure of `count_hits` as a share, with one entry per task."""
    network, size = job.network, job.problem.batch_size
    each = [index_batches({task: own}, size, job.devices.padded(size)) for task, own in examples.items()]
    batches, starts = np.concatenate(each), np.cumsum([0, *map(len, each)])[:-1]
    dispatches = [
        job.feed.settled(count_hits(network, job.metrics, method, pool, job.data, state, lanes))
        for pool, lanes, _ in job.feed.parts(batches, lanes_per_dispatch(network))
    ]
    sizes, figures = np.add.reduceat(batches[..., WEIGHT].sum(axis=1), starts), {}
    for key in dispatches[0]:
        sums = np.add.reduceat(np.concatenate([part[key] for part in dispatches])[: len(batches)], starts, dtype=float)
        figures[key] = (sums.T / sizes).T
    if "error" in figures:  # R² plays the part of the accuracy.
        figures["accuracy"] = 1 - figures["error"] / [own.labels.var(0, float).mean() or 1 for own in examples.values()]
    return {key: np.where(np.isfinite(shares), shares, np.array(None)).tolist() for key, shares in figures.items()}
