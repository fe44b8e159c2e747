"""`Predictor`: an experiment's or a classifier's stored model, as a pure function."""

import abc
import dataclasses
import logging
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.table_features import TableFeatures
from cl_jax.data.readers.images import as_array
from cl_jax.errors import InputError
from cl_jax.pretrained.backbone import Backbone
from cl_jax.pretrained.encoder import picture_spec

BATCH = "the batch"  # Messages use this name for inputs that come from Python.

TaskId = int | jax.Array | None

log = logging.getLogger("cl_jax")


class Prediction(NamedTuple):
    """What a `Predictor` returns.

    Attributes:
        probabilities: `[examples, outputs]`, for each class or label. A regression gives values in their own units.
        task: each example's given or inferred task, or -1 where there is none.
    """

    probabilities: jax.Array
    task: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor(abc.ABC):
    """A stored model as a pure function of raw inputs. `cl_jax.load` returns one for an experiment or a classifier.

    A predictor is also a pytree, so it can be an argument of a jitted function. A call has two steps: `encode` and
    `predict_encoded`. Tables and texts must be encoded outside `jit`, but the second step can always be traced.

    Attributes:
        backbone: the pretrained network that the inputs go through, or None.
        spec: the kind and the shape of the model's inputs.
        config: the settings that it was trained with.
    """

    backbone: Backbone | None
    spec: InputSpec = dataclasses.field(metadata={"static": True})
    config: Config = dataclasses.field(metadata={"static": True})

    def __call__(self, inputs: Any, task: TaskId = None) -> Prediction:
        """Predict on `inputs` like those that the model learned from. Images need its size, unless it has a backbone.

        A model that learned from a table takes a data frame, or a list of texts. The `task` counts from 0.
        """
        return self.predict_encoded(self.encode(inputs), task)

    def novelty(self, inputs: Any, task: TaskId = None) -> jax.Array:
        """Return a score that is above 0 for `inputs` less like the known classes than 95% of validation examples.

        `task` is as in a call.
        """
        return self.novelty_encoded(self.encode(inputs), task)

    @property
    @abc.abstractmethod
    def has_threshold(self) -> bool:
        """Whether the model has a threshold for unknown inputs, which `novelty` needs."""

    @abc.abstractmethod
    def class_names(self, task: int | None = -1) -> list[str]:
        """Return each output's class. Without a `task`, classes that share an output are joined by `|`."""

    def encode(self, inputs: Any) -> Any:
        """Return raw `inputs` as the array that the model takes, such as a backbone's features."""
        x = _as_numbers(inputs)
        if self.backbone:
            pixels = _as_rgb_pixels(x, self.config)
            fitted = self.backbone.preprocessing.fitted_in_jax(pixels)
            return through_backbone(self.backbone, fitted)
        if x.dtype == np.float32 and self.spec.needs_64_bits:
            log.warning("float32 is too coarse for this run's inputs: pass 64-bit NumPy arrays, outside jit")
        return self.spec.values(self.spec.arrange(BATCH, x))

    @abc.abstractmethod
    def predict_encoded(self, encoded: Any, task: TaskId = None) -> Prediction:
        """Predict on the `encoded` inputs, which `encode` has returned. `task` is as in a call."""

    @abc.abstractmethod
    def novelty_encoded(self, encoded: Any, task: TaskId = None) -> jax.Array:
        """Return the `novelty` of the `encoded` inputs. `task` is as in a call."""

    @abc.abstractmethod
    def table_features(self) -> TableFeatures | None:
        """Return how a table's columns become features, or None if the model takes no such columns."""

    def in_float32(self) -> Self:
        """Return the same predictor, with a backbone that computes in float32."""
        if not self.backbone:
            return self
        backbone = dataclasses.replace(self.backbone, precision="float32")
        return dataclasses.replace(self, backbone=backbone)


def through_backbone(backbone: Backbone, fitted: jax.Array) -> jax.Array:
    """Return a frozen backbone's features. A backbone with adapters is itself the model, and takes its inputs later."""
    return fitted if backbone.rank else backbone.features(fitted)


def _as_numbers(inputs: Any) -> Any:
    """Return the inputs as a NumPy or JAX array of numbers."""
    if hasattr(inputs, "toarray"):  # A SciPy sparse matrix has this method.
        inputs = inputs.toarray()
    x = inputs if isinstance(inputs, jax.Array) else as_array(inputs)
    if x.dtype.kind in "OSUMmc":
        raise InputError(f"the inputs must be numbers, not {x.dtype}")
    return x


def _as_rgb_pixels(images: Any, config: Config) -> jax.Array:
    """Return images of any layout and range as whole numbers from 0 to 255, `[examples, height, width, 3]`."""
    spec = picture_spec(BATCH, images.shape, config)
    pixels = jnp.asarray(spec.values(spec.arrange(BATCH, images)))
    pixels = pixels.round().clip(0, 255)
    return jnp.broadcast_to(pixels, (*pixels.shape[:3], 3))
