"""The model of a run's last finished task, as a pure function."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.core.composition import Method
from cl_jax.core.values import Batch, Learner
from cl_jax.data.contract import Contract
from cl_jax.engine.batches import Tables
from cl_jax.engine.network import Clock, Network
from cl_jax.errors import InputError

log = logging.getLogger("cl_jax")


class Prediction(NamedTuple):
    probabilities: jax.Array  # [examples, outputs]; `Predictor.class_names` names the outputs
    task: jax.Array  # [examples]: the task given or inferred, or -1 where there is none


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """A pure function of raw inputs. It is a pytree as well, so it can be an argument of a jitted function."""

    _method: Method
    _tables: Tables
    _learner: Learner
    _network: Network = dataclasses.field(metadata={"static": True})
    _contract: Contract = dataclasses.field(metadata={"static": True})
    _names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})  # [finished task][output]
    _max_gb: float = dataclasses.field(metadata={"static": True})

    def __call__(self, inputs: jax.typing.ArrayLike, task: int | jax.Array | None = None) -> Prediction:
        """`inputs` is a batch like those that the run was given. Images must have the run's size."""
        x: Any = inputs.toarray() if hasattr(inputs, "toarray") else inputs
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if x.dtype.kind in "OSUMmc":
            raise InputError(f"the inputs must be numbers, not {x.dtype}")
        if x.dtype == np.float32 and self._contract.needs_64_bits:
            log.warning("float32 is too coarse for this run's inputs: pass 64-bit NumPy arrays, outside jit")
        return self._on_values(self._contract.values(self._contract.arrange("the batch", x)), task)

    def _on_values(self, values: Any, task: int | jax.Array | None) -> Prediction:
        problem, learned, count = self._network.problem, len(self._names), values.shape[0]
        if isinstance(task, int | np.integer) and not 0 <= task < learned:
            raise InputError(f"the run has learned tasks 0 to {learned - 1}, not {task}")
        given = None if task is None else jnp.asarray(task)
        inputs = self._tables.normalise(self._contract.pad(jnp.asarray(values)), given)
        batch = Batch(inputs, jnp.zeros(count, int), jnp.int32(0), jnp.ones(count))
        batch = batch if given is None else batch.replace(task=given)

        # With the task given, a method that could infer it runs as it trained. Without, each example decides alone.
        method = self._method.readouts(problem).get("per_example", self._method) if task is None else self._method
        method = method if task is None else method.readouts(problem).get("task_given", method)
        clock = Clock.at(0, learned - 1)
        outputs = self._network.context(method, self._learner, self._tables, clock, "predict").forward(batch)
        inferred = outputs.task.ndim > 0
        if task is None and not inferred and problem.scenario == "task" and learned > 1:
            raise InputError(f"this run has one head per task: give the task, from 0 to {learned - 1}")
        logits = (
            outputs.logits if given is None else jnp.where(self._tables.class_ids[given] >= 0, outputs.logits, -jnp.inf)
        )
        tasks = given if given is not None else outputs.task if inferred else -1
        return Prediction(jax.nn.softmax(logits), jnp.broadcast_to(tasks, (count,)))

    def class_names(self, task: int | None = -1) -> list[str]:
        """Each output's class. Without a task, classes that share an output are joined by `|`."""
        if task is not None and task >= len(self._names):
            raise InputError(f"the run has learned tasks 0 to {len(self._names) - 1}, not {task}")
        rows = self._names if task is None or task < 0 else [self._names[task]]
        return ["|".join(dict.fromkeys(name for name in column if name)) for column in zip(*rows, strict=True)]
