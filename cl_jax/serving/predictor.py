"""The model of a run's last finished task, as a pure function."""

import abc
import dataclasses
import logging
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import CLASSIFICATION, Objective
from cl_jax.data.preprocessing.columns import table_features
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.values import table_texts, table_values
from cl_jax.data.readers.images import Decoder, as_array
from cl_jax.data.readers.tables import Table, is_table
from cl_jax.errors import InputError, logged_notes
from cl_jax.experiment.batches import DeviceData
from cl_jax.experiment.sources import read_inputs
from cl_jax.ops.calibration import sharpened
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.encoder import Encoder
from cl_jax.pretrained.sources import picture_spec
from cl_jax.training.network import Network
from cl_jax.training.predicting import Served, serve
from cl_jax.training.state import TrainerState

log = logging.getLogger("cl_jax")


class Prediction(NamedTuple):
    """What a `Predictor` returns.

    Attributes:
        probabilities: `[examples, outputs]`, for each class or label. A regression gives values in their own units.
        task: each example's given or inferred task, or -1 where there is none.
    """

    probabilities: jax.Array
    task: jax.Array


class Calibration(NamedTuple):
    sharpness: float = 1.0  # This is one over the temperature.
    threshold: float | None = None  # An input is declined if its novelty is above this.


class BasePredictor(abc.ABC):
    """A pure function of raw inputs. It is a pytree as well, so it can be an argument of a jitted function."""

    _spec: InputSpec
    _config: Config
    _backbone: Backbone | None

    def __call__(self, inputs: Any, task: int | jax.Array | None = None) -> Prediction:
        """Predict on `inputs` like those that the run was given. Images need its size, unless it has a backbone.

        A run that learned from a table takes a data frame, or a list of texts. The `task` counts from 0.
        """
        return self._on_values(self._values(inputs), task)

    def novelty(self, inputs: Any, task: int | jax.Array | None = None) -> jax.Array:
        """Return a score that is above 0 for `inputs` less like the known classes than 95% of validation examples."""
        return self._novelty(self._values(inputs), task)

    def _values(self, inputs: Any) -> Any:
        spec, config = self._spec, self._config
        if is_table(inputs) and (spec.columns or config.text):
            with logged_notes() as notes:
                return self._values_of_table(read_inputs("the batch", inputs, spec.schema, config), notes)
        if config.text:
            if isinstance(inputs, str) or not all(isinstance(text, str) for text in inputs):
                raise InputError("the inputs must be a list of texts, or a data frame")
            with logged_notes() as notes:
                return self._values_of_texts("the batch", list(inputs), notes)
        if spec.columns:
            raise InputError("this run matches columns by name: pass a data frame, or the path of a table")
        x: Any = inputs.toarray() if hasattr(inputs, "toarray") else inputs
        x = x if isinstance(x, jax.Array) else as_array(x)
        if x.dtype.kind in "OSUMmc":
            raise InputError(f"the inputs must be numbers, not {x.dtype}")
        if self._backbone:
            pictures = picture_spec("the batch", x.shape, config)
            x = jnp.asarray(pictures.values(pictures.arrange("the batch", x))).round().clip(0, 255)
            return self._values_of_fitted(
                self._backbone.preprocessing.fitted_in_jax(jnp.broadcast_to(x, (*x.shape[:3], 3)))
            )
        if x.dtype == np.float32 and spec.needs_64_bits:
            log.warning("float32 is too coarse for this run's inputs: pass 64-bit NumPy arrays, outside jit")
        return spec.values(spec.arrange("the batch", x))

    def _values_of_fitted(self, x: jax.Array) -> jax.Array:
        return x if not self._backbone or self._backbone.rank else self._backbone.features(x)

    def _values_of_table(self, table: Table, notes: list[str]) -> np.ndarray:
        if self._backbone:
            return self._values_of_texts(table.name, table_texts(table, self._config.text), notes)
        return table_features(table.name, self._spec.columns, table_values(table, self._spec.schema), notes)

    def _values_of_texts(self, name: str, texts: Any, notes: list[str]) -> np.ndarray:
        assert self._backbone
        encoder = Encoder(self._backbone)
        notes += encoder.notes_on_cuts(name, texts)
        return encoder.encode(name, texts, Decoder(), remember=False)[0]

    @property
    def _objective(self) -> Objective:
        return CLASSIFICATION

    @abc.abstractmethod
    def class_names(self, task: int | None = -1) -> list[str]:
        """Return each output's class. Without a `task`, classes that share an output are joined by `|`."""

    @abc.abstractmethod
    def _on_values(self, values: Any, task: int | jax.Array | None) -> Prediction: ...

    @abc.abstractmethod
    def _novelty(self, values: Any, task: int | jax.Array | None) -> jax.Array: ...


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Predictor(BasePredictor):
    """The model of an experiment's last finished task."""

    _method: Combination
    _data: DeviceData
    _state: TrainerState
    _network: Network = dataclasses.field(metadata={"static": True})
    _spec: InputSpec = dataclasses.field(metadata={"static": True})
    _names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata={"static": True})  # Each task has a row.
    _config: Config = dataclasses.field(metadata={"static": True})
    _backbone: Backbone | None
    _calibration: Calibration = dataclasses.field(metadata={"static": True})

    @property
    def _objective(self) -> Objective:
        return self._network.problem.objective

    def _on_values(self, values: Any, task: int | jax.Array | None) -> Prediction:
        outputs, tasks, _ = self._served(values, task)
        expected = self._network.problem.objective._expected(sharpened(outputs, self._calibration.sharpness))
        return Prediction(self._data.in_own_units(expected, tasks.clip(0)), tasks)

    def _novelty(self, values: Any, task: int | jax.Array | None) -> jax.Array:
        if self._calibration.threshold is None:
            raise InputError(
                "this model has no threshold for unknown inputs. A run of classes takes one when its last task ends, "
                "and it holds only for the run's own settings"
            )
        return self._served(values, task).novelty - self._calibration.threshold

    def _served(self, values: Any, task: int | jax.Array | None) -> Served:
        learned = len(self._names)
        if isinstance(task, int | np.integer) and not 0 <= task < learned:
            raise InputError(f"the run has learned tasks 0 to {learned - 1}, not {task}")
        given = None if task is None else jnp.asarray(task)
        inputs = self._data.normalise(self._spec.pad(jnp.asarray(values)), given)
        return serve(self._network, self._method, self._state, inputs, given, learned)

    def class_names(self, task: int | None = -1) -> list[str]:
        """Return each output's class. Without a `task`, classes that share an output are joined by `|`."""
        if task is not None and task >= len(self._names):
            raise InputError(f"the run has learned tasks 0 to {len(self._names) - 1}, not {task}")
        rows = self._names if task is None or task < 0 else [self._names[task]]
        return ["|".join(dict.fromkeys(name for name in column if name)) for column in zip(*rows, strict=True)]
