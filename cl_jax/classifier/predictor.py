"""A classifier as a pure JAX function, for `cl_jax.load` and for export."""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.classifier import store
from cl_jax.classifier.config import ClassifierConfig
from cl_jax.classifier.model import DECLINED, ClassifierModel
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.plain_arrays import are_images
from cl_jax.data.preprocessing.table_features import TableFeatures
from cl_jax.data.readers.tables import is_table
from cl_jax.data.sources import read_input_table
from cl_jax.errors import InputError, logged_notes
from cl_jax.serving.predictor import BATCH, Prediction, Predictor, TaskId


@dataclasses.dataclass(frozen=True, eq=False)
class _StaticModel:
    """A holder that is compared by identity, so that `jit` can take the model as static."""

    model: ClassifierModel


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ClassifierPredictor(Predictor):
    """A classifier's solved head. It computes in float32, and takes no notice of a task."""

    _parameters: Any
    _biases: jax.Array
    _static: _StaticModel = dataclasses.field(metadata={"static": True})

    @property
    def has_threshold(self) -> bool:
        return len(self._static.model.novelties) > 0

    def class_names(self, task: int | None = -1) -> list[str]:
        return self._static.model.classes.names

    def encode(self, inputs: Any) -> Any:
        model = self._static.model
        if is_table(inputs):
            inputs = read_input_table(BATCH, inputs, model.inputs.schema, self.config)
        elif self._takes_arrays() and not are_images(inputs):
            return super().encode(inputs)
        with logged_notes() as notes:
            examples = model.inputs.read(BATCH, inputs, notes, "predict")
            return examples.features(np.arange(examples.size))

    def predict_encoded(self, encoded: Any, task: TaskId = None) -> Prediction:
        model = self._static.model
        features = _flattened(encoded)
        with jax.default_matmul_precision("highest"):
            logits = model.head.logits(self._parameters, features)
        logits = logits[:, model.classes.predicted] + self._biases
        return Prediction(jax.nn.softmax(logits), task=jnp.full(features.shape[0], -1))

    def novelty_encoded(self, encoded: Any, task: TaskId = None) -> jax.Array:
        model = self._static.model
        with jax.default_matmul_precision("highest"):
            novelty = model.head.novelty(self._parameters, _flattened(encoded), model.classes.predicted)
        return novelty - model.threshold(DECLINED)

    def table_features(self) -> TableFeatures | None:
        return self._static.model.inputs.table_features()

    def _takes_arrays(self) -> bool:
        """Return whether the model learned from arrays or images, and so from neither columns nor texts."""
        if self.backbone:
            return not self.backbone.reads_text
        return self._static.model.inputs.kind != "table" and not self.spec.columns


def load_classifier(folder: Path) -> Predictor:
    """Return the predictor of the latest version in a classifier's folder."""
    model, config = store.load(folder)
    if not model.examples:
        raise InputError(f"{folder} has forgotten all its examples")
    return classifier_predictor(model, config)


def classifier_predictor(model: ClassifierModel, config: ClassifierConfig) -> Predictor:
    """Return the predictor of a classifier's model."""
    if not model.examples:
        raise InputError("this model has no example: it has not learned any, or has forgotten them all")
    inputs = model.inputs
    return ClassifierPredictor(
        backbone=getattr(inputs, "backbone", None),
        spec=getattr(inputs, "spec", InputSpec("features", (len(inputs.names),))),
        config=config.reading,
        _parameters=jax.tree.map(_as_float32, model.head.solved()),
        _biases=_as_float32(model.biases(config.class_weight)),
        _static=_StaticModel(model),
    )


def _as_float32(array: Any) -> jax.Array:
    return jnp.asarray(array, jnp.float32)


def _flattened(encoded: Any) -> jax.Array:
    features = _as_float32(encoded)
    return features.reshape(features.shape[0], -1)
