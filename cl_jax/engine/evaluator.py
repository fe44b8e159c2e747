"""Accuracy on many tasks at once: each dispatch maps over lanes that hold one batch of one task each."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Method
from cl_jax.core.values import Learner
from cl_jax.engine.batches import TASK, WEIGHT, Tables, filled, index_batches
from cl_jax.engine.job import Job
from cl_jax.engine.network import Clock, Network

MAX_ACTIVATIONS = 2**25


@partial(jax.jit, static_argnums=0)
def _deploy(network: Network, method: Method, tables: Tables, learner: Learner, clock: Clock) -> Learner | None:
    deployed = method.deploy(learner, network.context(method, learner, tables, clock, "predict"))
    unchanged = all(a is b for a, b in zip(jax.tree.leaves(deployed), jax.tree.leaves(learner), strict=True))
    return None if unchanged else network.devices.replicate(deployed)


def deploy(network: Network, method: Method, tables: Tables, learner: Learner, clock: Clock) -> Learner:
    """The learner that predicts after the clock's task. For most methods it is the same one, and is not copied."""
    return _deploy(network, method, tables, learner, clock) or learner


@partial(jax.jit, static_argnums=0)
def count_hits(
    network: Network, method: Method, pool: jax.Array, tables: Tables, learner: Learner, lanes: jax.Array, clock: Clock
) -> dict[str, jax.Array]:
    """Per lane: the right predictions and, where the method infers the task, how often it chose each."""
    ctx = network.context(method, learner, tables, clock, "predict")

    def lane(index: jax.Array) -> dict[str, jax.Array]:
        batch = tables.batch(pool, index, mixed=False)
        outputs = ctx.forward(batch)
        predicted = outputs.logits.argmax(-1)
        right = predicted == batch.labels
        if learner.heads is not None:  # another task's head is right only if it names the same class
            right = tables.class_ids[outputs.task, predicted] == tables.class_ids[batch.task, batch.labels]
        counts = {"accuracy": jnp.sum(batch.weight * right)}
        if outputs.layer_tasks is not None:
            counts["layer_identification"] = jnp.sum(batch.weight * (outputs.layer_tasks == batch.task), axis=1)
        if outputs.task.ndim:
            counts["task_confusion"] = jnp.zeros(network.problem.tasks).at[outputs.task].add(batch.weight)
        return counts

    return network.devices.replicate(jax.vmap(lane)(network.devices.shard(lanes, axis=1)))


def lanes_per_dispatch(network: Network) -> int:
    """Wide enough to fill the device, but never needing much more memory than a training step."""
    examples = min(256 if jax.default_backend() == "cpu" else 2048, MAX_ACTIVATIONS // network.activations)
    return max(1, examples // network.problem.batch_size)


def evaluate(job: Job, method: Method, learner: Learner, seen: int, tasks: Any, split: str = "test") -> dict[str, Any]:
    """Each figure of `count_hits` as a share, with one entry per task. `seen` is the last task that counts as seen."""
    network, size = job.network, job.network.problem.batch_size
    padded, width = network.devices.padded(size), lanes_per_dispatch(network)
    batches = np.concatenate([index_batches({task: getattr(job.tasks[task], split)}, size, padded) for task in tasks])
    clock = Clock.at(job.seed, seen)
    dispatches = [
        count_hits(network, method, job.pool, job.tables, learner, filled(batches[i : i + width], width), clock)
        for i in range(0, len(batches), width)
    ]
    counts = {key: np.concatenate([part[key] for part in dispatches])[: len(batches)] for key in dispatches[0]}
    lanes_of = [batches[:, 0, TASK] == task for task in tasks]
    return {
        key: [(values[lanes].sum(axis=0, dtype=float) / batches[lanes, :, WEIGHT].sum()).tolist() for lanes in lanes_of]
        for key, values in counts.items()
    }
