"""A classifier as a pure JAX function, for `cl_jax.load` and for export."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.classifier import folder as folders
from cl_jax.classifier.inputs.arrays import are_images
from cl_jax.classifier.model import DECLINED, Model
from cl_jax.classifier.options import config_of
from cl_jax.classifier.sources import read_inputs
from cl_jax.config.schema import Config
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.tables import is_table
from cl_jax.errors import InputError, logged_notes
from cl_jax.pretrained.backbone import Backbone
from cl_jax.serving.predictor import BasePredictor, Prediction


@dataclasses.dataclass(frozen=True, eq=False)
class _Facts:
    """It is compared by identity, so `jit` can take it as static."""

    model: Model
    config: Config


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassifierPredictor(BasePredictor):
    """It computes in float32, and takes no notice of a task."""

    _parameters: Any
    _biases: jax.Array
    _backbone: Backbone | None
    _facts: _Facts = dataclasses.field(metadata={"static": True})

    @classmethod
    def load(cls, folder: Path) -> "ClassifierPredictor":
        model, options = folders.load(folder)
        if not model.examples:
            raise InputError(f"{folder} has forgotten all its examples")
        arrays = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.float32), (model.head.solved(), model.biases(options["class_weight"]))
        )
        return cls(*arrays, getattr(model.inputs, "backbone", None), _Facts(model, config_of(options)))  # type: ignore[call-arg]

    @property
    def _spec(self) -> InputSpec:  # type: ignore[override]
        inputs = self._facts.model.inputs
        return getattr(inputs, "spec", InputSpec("features", (len(inputs.names),)))

    @property
    def _config(self) -> Config:  # type: ignore[override]
        return self._facts.config

    def class_names(self, task: int | None = -1) -> list[str]:
        return self._facts.model.classes.names

    def _values(self, inputs: Any) -> Any:
        model, config = self._facts.model, self._facts.config
        if is_table(inputs):
            inputs = read_inputs("the batch", inputs, model, config)
        elif model.inputs.kind != "table" and not self._spec.columns and not are_images(inputs):
            return super()._values(inputs)
        with logged_notes() as notes:
            examples = model.inputs.read("the batch", inputs, notes, "predict")
            return examples.features(np.arange(examples.size))

    def _on_values(self, values: Any, task: int | jax.Array | None) -> Prediction:
        model, x = self._facts.model, _flat(values)
        with jax.default_matmul_precision("highest"):
            logits = model.head.logits(self._parameters, x)[:, model.classes.predicted] + self._biases
        return Prediction(jax.nn.softmax(logits), jnp.full(x.shape[0], -1))

    def _novelty(self, values: Any, task: int | jax.Array | None) -> jax.Array:
        model = self._facts.model
        with jax.default_matmul_precision("highest"):
            return model.head.novelty(self._parameters, _flat(values), model.classes.predicted) - model.threshold(
                DECLINED
            )


def _flat(values: Any) -> jax.Array:
    x = jnp.asarray(values, jnp.float32)
    return x.reshape(x.shape[0], -1)
