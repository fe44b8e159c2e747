"""The model of a run's last finished task, as a pure function."""

import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.backbones.backbone import Backbone
from cl_jax.core.composition import Method
from cl_jax.core.values import Learner
from cl_jax.data.contract import Contract
from cl_jax.data.encoded import picture_contract
from cl_jax.engine.batches import Tables
from cl_jax.errors import InputError
from cl_jax.training.clock import Clock
from cl_jax.training.keys import seed_pool
from cl_jax.training.network import Network
from cl_jax.training.serving import serve

log = logging.getLogger("cl_jax")


class Prediction(NamedTuple):
    """What a `Predictor` returns.

    Attributes:
        probabilities: `[examples, outputs]`, of the classes or labels; for a regression, the values in their own units.
        task: `[examples]`: the task given or inferred, or -1 where there is none.
    """

    probabilities: jax.Array
    task: jax.Array

    @property
    def values(self) -> jax.Array:
        """A fitter name for the first field, after a regression."""
        return self.probabilities


def clock_after(learned: int, tables: Tables) -> Clock:
    return Clock.at(seed_pool(0), tables.class_ids >= 0, learned - 1)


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
    _reading: tuple[tuple[str, Any], ...] = dataclasses.field(metadata={"static": True})  # the settings for inputs
    _backbone: Backbone | None

    def __call__(self, inputs: jax.typing.ArrayLike, task: int | jax.Array | None = None) -> Prediction:
        """`inputs` is a batch like those that the run was given, with images of its size unless it has a backbone.

        `task` counts from 0.
        """
        x: Any = inputs.toarray() if hasattr(inputs, "toarray") else inputs
        x = x if isinstance(x, jax.Array) else np.asarray(x)
        if x.dtype.kind in "OSUMmc":
            raise InputError(f"the inputs must be numbers, not {x.dtype}")
        if self._backbone:
            pictures = picture_contract("the batch", x.shape, dict(self._reading))
            x = jnp.asarray(pictures.values(pictures.arrange("the batch", x))).round().clip(0, 255)
            x = self._backbone.features(
                self._backbone.preprocessing.fitted_in_jax(jnp.broadcast_to(x, (*x.shape[:3], 3)))
            )
        elif x.dtype == np.float32 and self._contract.needs_64_bits:
            log.warning("float32 is too coarse for this run's inputs: pass 64-bit NumPy arrays, outside jit")
        return self._on_values(self._contract.values(self._contract.arrange("the batch", x)), task)

    def _on_values(self, values: Any, task: int | jax.Array | None) -> Prediction:
        network, learned = self._network, len(self._names)
        if isinstance(task, int | np.integer) and not 0 <= task < learned:
            raise InputError(f"the run has learned tasks 0 to {learned - 1}, not {task}")
        given = None if task is None else jnp.asarray(task)
        inputs = self._tables.normalise(self._contract.pad(jnp.asarray(values)), given)
        clock = clock_after(learned, self._tables)
        outputs, tasks = serve(network, self._method, self._learner, clock, inputs, given, learned)
        expected = network.problem.objective._expected(outputs)
        return Prediction(self._tables.in_own_units(expected, tasks.clip(0)), tasks)

    def class_names(self, task: int | None = -1) -> list[str]:
        """Each output's class. Without a `task`, classes that share an output are joined by `|`."""
        if task is not None and task >= len(self._names):
            raise InputError(f"the run has learned tasks 0 to {len(self._names) - 1}, not {task}")
        rows = self._names if task is None or task < 0 else [self._names[task]]
        return ["|".join(dict.fromkeys(name for name in column if name)) for column in zip(*rows, strict=True)]
