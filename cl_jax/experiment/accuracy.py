"""Metrics on many tasks at once: each dispatch maps over lanes that hold one batch of one task each."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Combination
from cl_jax.core.objectives import CLASSIFICATION, PerExample
from cl_jax.core.values import Learner
from cl_jax.data.tasks.curriculum import Examples
from cl_jax.experiment.batches import index_batches
from cl_jax.experiment.job import Job
from cl_jax.runtime.devices import Devices
from cl_jax.training.device_data import WEIGHT, DeviceData, Pool
from cl_jax.training.network import Network
from cl_jax.training.predicting import deployed, predict_context
from cl_jax.training.state import TrainerState

# Each pair is the most examples and the most activations of one dispatch.
CPU_LIMITS = (256, 2**21)
ACCELERATOR_LIMITS = (2048, 2**25)


def evaluate(
    job: Job, method: Combination, state: TrainerState, seen: int, tasks: Iterable[int], split: str = "test"
) -> dict[str, Any]:
    """Return the figures of `evaluate_on` for a split of some tasks, as if the task `seen` had just ended."""
    examples = {task: getattr(job.tasks[task], split) for task in tasks}
    return evaluate_on(job, method, job.after(state, seen), examples)


def evaluate_on(job: Job, method: Combination, state: TrainerState, examples: dict[int, Examples]) -> dict[str, Any]:
    """Return each figure of `count_hits` as a mean for each task. One that is not finite becomes None."""
    size = job.problem.batch_size
    by_task = [index_batches({task: of_task}, size, job.devices.padded(size)) for task, of_task in examples.items()]
    batches = np.concatenate(by_task)
    first_batches = np.cumsum([0, *map(len, by_task)])[:-1]
    task_sizes = np.add.reduceat(batches[..., WEIGHT].sum(axis=1), first_batches)

    dispatches = []
    for part in job.feed.parts(batches, lanes_per_dispatch(job.network)):
        counts = count_hits(job.network, job.metrics, method, part.pool, job.data, state, part.batches)
        dispatches.append(job.feed.settled(counts))

    figures = {}
    for key in dispatches[0]:
        batch_sums = np.concatenate([counts[key] for counts in dispatches])[: len(batches)]
        task_sums = np.add.reduceat(batch_sums, first_batches, dtype=float)
        figures[key] = (task_sums.T / task_sizes).T
    if "error" in figures:  # In a regression, R² plays the part of the accuracy.
        variances = [of_task.labels.var(0, float).mean() or 1 for of_task in examples.values()]
        figures["accuracy"] = 1 - figures["error"] / variances
    return {key: np.where(np.isfinite(means), means, np.array(None)).tolist() for key, means in figures.items()}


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
    ctx = predict_context(network, method, state)
    objective = network.problem.objective

    def count_lane(index: jax.Array) -> dict[str, jax.Array]:
        batch = data.batch(pool, index, mixed=False)
        outputs = ctx.forward(batch)
        values = data.in_own_units(outputs.logits, outputs.task)
        targets = data.in_own_units(batch.labels, batch.task)
        scores = {f"metrics.{name}": metric(values, targets) for name, metric in metrics}
        scores[objective.metric_name] = objective.metric(values, targets)  # type: ignore[misc]
        if objective == CLASSIFICATION and state.learner.heads is not None:
            # Another task's head is right only if it names the same class.
            predicted_class = data.class_ids[outputs.task, values.argmax(-1)]
            scores["accuracy"] = predicted_class == data.class_ids[batch.task, targets]
        counts = {name: jnp.sum(jnp.where(batch.weight > 0, score, 0), dtype=float) for name, score in scores.items()}
        if outputs.layer_tasks is not None:
            counts["layer_identification"] = jnp.sum(batch.weight * (outputs.layer_tasks == batch.task), axis=1)
        if outputs.task.ndim:
            counts["task_confusion"] = jnp.zeros(network.problem.tasks).at[outputs.task].add(batch.weight)
        return counts

    return data.devices.replicate(jax.vmap(count_lane)(data.devices.shard(lanes, axis=1)))


def lanes_per_dispatch(network: Network) -> int:
    """Return enough batches to fill the device, but stay within a CPU's cache and near a training step's memory."""
    most_examples, most_activations = CPU_LIMITS if jax.default_backend() == "cpu" else ACCELERATOR_LIMITS
    examples = min(most_examples, most_activations // network.activations)
    return max(1, examples // network.problem.batch_size)


def deploy(network: Network, devices: Devices, method: Combination, state: TrainerState) -> TrainerState:
    """Return the state that predicts. For most methods it has the same learner, which is not copied."""
    learner = _deploy(network, devices, method, state)
    return state if learner is None else state._replace(learner=learner)


@partial(jax.jit, static_argnums=(0, 1))
def _deploy(network: Network, devices: Devices, method: Combination, state: TrainerState) -> Learner | None:
    """Return the learner that predicts, or None if that is the state's own."""
    learner = deployed(network, method, state).learner
    old_leaves = [id(leaf) for leaf in jax.tree.leaves(state.learner)]
    new_leaves = [id(leaf) for leaf in jax.tree.leaves(learner)]
    return None if new_leaves == old_leaves else devices.replicate(learner)
