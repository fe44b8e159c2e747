"""`cl_jax.Classifier`: the model behind scikit-learn's interface."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from cl_jax.classifier import folder as folders
from cl_jax.classifier.classes import Label
from cl_jax.classifier.inputs.arrays import ArrayInputs, are_images
from cl_jax.classifier.inputs.table import TableInputs
from cl_jax.classifier.model import DECLINED, Model
from cl_jax.classifier.options import check_options, config_of, new_model
from cl_jax.data.names import column_key
from cl_jax.data.preprocessing.labels import encode_labels
from cl_jax.data.readers.images import image_source, is_image
from cl_jax.data.readers.tables import read_table
from cl_jax.errors import InputError, logged_notes
from cl_jax.storage.folder import open_folder

log = logging.getLogger("cl_jax")


class _Visit(NamedTuple):
    """What a folder held when a classifier was last loaded from it or saved to it."""

    file: str  # This was the latest version's file.
    forgets: int  # The classifier had forgotten examples so many times by then.


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns from whatever arrives, and can be corrected exactly.

    After any sequence of learning, forgetting and editing, it is the model that one `fit` on the remaining data would
    give. Only a table's model also depends a little on the order of its rows. It stores sums over its examples and a
    short digest of each, and no copy of one. Sums are not anonymous, so keep it as confidential as its data.

    `X` is a list of texts or images, an array, or a data frame. An image is a path, a file's bytes, an open file or a
    Pillow image. The methods that change the model do so in place, and return it.

    Args:
        backbone: a Hugging Face id, a folder, or `"patches"`. Tables and plain features need none; for texts and image
            files one is picked.
        head: `"ridge"`, `"ncm"`, `"slda"`, `"fecam"` or `"ranpac"`. By default it suits the data.
        text: the column of a data frame that holds the texts, or several that are read as one text.
        class_weight: `"balanced"` gives every class the same prior, in place of its frequency. A dictionary multiplies
            the priors. It may be changed at any time.
        temperature: a fixed one, in place of the one that the data gives.
        settings: what the command's `--set` takes, such as `{"data.ignore": ["name"]}`.

    Examples:
        >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
        >>> model.rename({"high": "far"}).predict([[4.9]]).tolist()
        ['far']
    """

    # scikit-learn lets `__init__` set only the parameters, so these have their first values here.
    _visits: Mapping[Path, _Visit] = {}
    _forgets = 0
    _first_columns: tuple[Any, ...] | None = None  # They are as the first data frame named them.

    def __init__(
        self,
        backbone: str | None = None,
        *,
        head: str | None = None,
        text: str | Sequence[str] | None = None,
        class_weight: str | dict[Label, float] | None = None,
        temperature: float | None = None,
        settings: dict[str, Any] | None = None,
    ) -> None:
        self.backbone = backbone
        self.head = head
        self.text = text
        self.class_weight = class_weight
        self.temperature = temperature
        self.settings = settings

    @property
    def classes_(self) -> np.ndarray:
        """The classes, sorted, in the order of the columns of `predict_proba`."""
        return self._model().classes.values

    @property
    def n_features_in_(self) -> int:
        """The number of a table's columns, or of an example's features."""
        return len(self._columns() or self._model().inputs.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns. It exists only if the model learned from a table whose columns have names."""
        columns = self._columns()
        if not columns or not all(isinstance(name, str) for name in self._first_columns or ()):
            raise AttributeError("feature_names_in_ exists only after learning from a table with named columns")
        return np.array(columns, object)

    def fit(self, X: Any, y: Any) -> Self:
        """Begin anew, and learn the examples `X` with the labels `y`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], [0, 0, 1, 1])
            >>> model.predict([[0.1], [4.9]]).tolist()
            [0, 1]
        """
        self.__dict__.pop("label_", None)
        return self._learn(X, y, None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more examples `X` with the labels `y`, down to one. `classes` is not needed, and is ignored.

        A text or image that was learned before is skipped, or moves if its label is another. A table or array that
        repeats an earlier one adds only the rows that are new or have another label. A single row is always learned.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.partial_fit([[-9.0]], ["negative"]).classes_.tolist()
            ['high', 'low', 'negative']
        """
        return self._learn(X, y, getattr(self, "model_", None))

    def forget(self, X: Any, y: Any) -> Self:
        """Remove examples `X` that were learned with the labels `y`. If one of them was not, nothing changes.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.forget([[5.0], [5.2]], ["high", "high"]).classes_.tolist()
            ['low']
        """
        model = self._model()
        with logged_notes() as notes:
            folders.forget_examples(model, "X", self._inputs(X, model), _labels(y), notes)
        self._forgets += 1
        return self

    def rename(self, names: Mapping[Label, Label]) -> Self:
        """Give classes new `names`, by their old ones. Classes that end with one name are merged.

        Examples:
            >>> model = Classifier().fit([[0.0], [5.0], [9.0]], ["cat", "dog", "wolf"])
            >>> model.rename({"wolf": "dog"}).classes_.tolist()
            ['cat', 'dog']
        """
        self._model().rename(names)
        return self

    def drop(self, classes: Iterable[Label]) -> Self:
        """Stop predicting these `classes`. Their rows stay in a shared matrix until you `forget` them.

        Examples:
            >>> model = Classifier().fit([[0.0], [5.0], [9.0]], ["cat", "dog", "wolf"])
            >>> model.drop(["wolf"]).predict([[9.0]]).tolist()
            ['dog']
        """
        model = self._model()
        digests = model.ledger.digests
        model.drop([classes] if isinstance(classes, str | int) else list(classes))
        folders.uncache_removed(digests, model)
        return self

    def merge(self, other: "Classifier") -> Self:
        """Learn all that the `other` classifier has learned. Models of tables must be `shard`s of one model.

        Examples:
            >>> low = Classifier().fit([[0.0], [0.2]], ["low", "low"])
            >>> high = Classifier().fit([[5.0], [5.2]], ["high", "high"])
            >>> low.merge(high).predict([[0.1], [4.9]]).tolist()
            ['low', 'high']
        """
        if hasattr(self, "model_"):
            self.model_.merge(other._model())
        else:
            (model := other._model().emptied()).merge(other._model())
            self.model_: Model = model
        self._visits = {**other._visits, **self._visits}
        self._forgets += other._forgets
        return self

    def shard(self) -> "Classifier":
        """Return an empty classifier that reads and scales its inputs like this one, so that the two can `merge`.

        From then on, neither of them decides a table's scales again.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> shard = model.shard().partial_fit([[-9.0]], ["negative"])
            >>> shard.classes_.tolist(), model.merge(shard).classes_.tolist()
            (['negative'], ['high', 'low', 'negative'])
        """
        shard = clone(self)
        shard.model_ = self._model().emptied()
        return shard

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each example in `X`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.predict([[0.1], [4.9]]).tolist()
            ['low', 'high']
        """
        shares = self.predict_proba(X)
        return self.classes_[shares.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of the examples `X`, as `[examples, classes]` in the order of `classes_`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> shares = model.predict_proba([[4.9]])
            >>> shares.shape, round(float(shares.sum()), 6), model.classes_[shares.argmax()]
            ((1, 2), 1.0, 'high')
        """
        return self._predict(X, with_novelty=False)[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the examples `X`, each with its `sample_weight`. `y` may spell a class in any way.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.score([[0.1], [4.9]], ["Low", "high."])
            1.0
        """
        model = self._model()
        _, truth = encode_labels("y", _labels(y), model.classes.names, model.merges_names, [])
        return float(accuracy_score(truth, self.predict_proba(X).argmax(axis=1), sample_weight=sample_weight))

    def novelty(self, X: Any, decline: float = DECLINED) -> np.ndarray:
        """Return a score for each example in `X`. It is above 0 for about the share `decline` of known inputs.

        Examples:
            >>> X = np.linspace(0, 1, 40)[:, None]
            >>> model = Classifier().fit(X, X[:, 0] > 0.5)
            >>> (model.novelty([[0.4], [50.0]]) > 0).tolist()
            [False, True]
        """
        threshold = self._model().threshold(decline)
        return self._predict(X, with_novelty=True)[1] - threshold

    def save(self, folder: str | os.PathLike[str]) -> Self:
        """Store the model as the latest version in the `folder`, which the command can use too.

        It refuses a folder that has changed since the model was loaded from it or saved to it. After a `forget`, each
        folder loses its older versions at the next `save` there, since they would still hold the rows.

        Examples:
            >>> import tempfile
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = model.save(folder)
            ...     Classifier.load(folder).predict([[4.9]]).tolist()
            ['high']
        """
        path, options = Path(folder).expanduser(), self.get_params()
        if open_folder(path).product == "experiment":
            folders.load(path)  # It refuses an experiment that is no classifier.
        options["backbone"] = options["backbone"] and os.fspath(options["backbone"])
        options["settings"] = (
            {"label": self.label_} | dict(options["settings"] or {}) if hasattr(self, "label_") else options["settings"]
        )
        if isinstance(weights := options["class_weight"], dict):
            options["class_weight"] = {str(label): float(weight) for label, weight in weights.items()}
        visit = self._visits.get(path.resolve())
        erases = self._forgets > (visit.forgets if visit else 0)
        stored = folders.Stored(self._model(), options)
        facts = {"has_forgotten": True} if erases else {}
        change = folders.Change(stored, "save", "saved from Python", facts, erases_history=erases)
        self._note_visit(path, folders.replace(path, change, visit.file if visit else None))
        return self

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> "Classifier":
        """Return the latest version in the `folder`. Loading runs no code. `save` has an example."""
        path = Path(folder).expanduser()
        stored, history = folders.load_with_history(path)
        classifier = cls(**stored.options)
        classifier.model_ = stored.model
        classifier._forgets = int(folders.has_forgotten(history))
        classifier._note_visit(path, folders.latest_file(history))
        return classifier

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _model(self) -> Model:
        check_is_fitted(self, "model_")
        return self.model_

    def _note_visit(self, folder: Path, file: str) -> None:
        self._visits = {**self._visits, folder.resolve(): _Visit(file, self._forgets)}

    def _columns(self) -> list[str]:
        """Return the columns that the model learned from, in their first spelling, or none if it took no table."""
        inputs = self._model().inputs
        spelled = {column_key(str(name)): str(name) for name in self._first_columns or ()}
        if isinstance(inputs, TableInputs):
            return [spelled.get(column_key(field.name), field.name) for field in inputs.schema]
        if inputs.kind == "backbone":
            return [*spelled.values()] or config_of(self.get_params()).text_columns
        return []

    def _learn(self, X: Any, y: Any, model: Model | None) -> Self:
        check_options(self.get_params())
        labels, label = _labels(y), getattr(y, "name", None)
        x = self._inputs(X, model, label)
        is_first = model is None
        with logged_notes() as notes:
            model = model or new_model("X", x, self.get_params(), notes)
            learned = model.learn("X", x, labels, notes, is_event=len(labels) == 1)
            if learned.skipped and not model.inputs.are_unique:
                notes.append(f"{learned.skipped:,} row(s) are skipped, since they repeat an earlier table")
        log.info("; ".join([learned.summary(), *learned.details()]))
        self.model_ = model
        if is_first:
            self._first_columns = tuple(getattr(X, "column_names", getattr(X, "columns", ())))
        if isinstance(label, str) and not hasattr(self, "label_"):
            self.label_ = label
        return self

    def _predict(self, X: Any, with_novelty: bool) -> tuple[np.ndarray, np.ndarray]:
        model = self._model()
        check_options(self.get_params())
        with logged_notes() as notes:
            return model.predict("X", self._inputs(X, model), notes, model.biases(self.class_weight), with_novelty)

    def _inputs(self, X: Any, model: Model | None, label: Any = None) -> Any:
        """Check plain features as scikit-learn does, and keep the labels' column out of a table."""
        inputs = model and model.inputs
        takes_array = isinstance(inputs, ArrayInputs) and not inputs.spec.columns
        if hasattr(X, "columns") and not takes_array:
            table = read_table("X", X, [field.name for field in getattr(inputs, "schema", ()) if field.inputs])
            names = (label, getattr(self, "label_", None), (self.settings or {}).get("label"))
            return table.without(*(name for name in names if isinstance(name, str)))
        if isinstance(X, str):
            raise InputError("X must be a list of examples, even if there is one")
        if is_image(X):
            X = [X]
        if isinstance(X, list | tuple):
            # A stream can be read only once, so it is read here.
            X = [image_source(example) if hasattr(example, "read") else example for example in X]
        if (inputs and not takes_array) or (self.backbone and not inputs) or are_images(X):
            return X
        x = check_array(X, accept_sparse=True, allow_nd=True, estimator=self, input_name="X")
        if takes_array and x.ndim == 2 and x.shape[1] != self.n_features_in_:
            name = type(self).__name__
            raise InputError(
                f"X has {x.shape[1]} features, but {name} is expecting {self.n_features_in_} features as input"
            )
        return x


def _labels(y: Any) -> np.ndarray:
    if y is None:
        raise InputError("Classifier requires y to be passed, but the target y is None")
    labels = column_or_1d(np.array(y, object) if isinstance(y, list) and len({*map(type, y)}) > 1 else y, warn=True)
    if labels.dtype.kind in "fc":
        check_classification_targets(check_array(labels, ensure_2d=False, input_name="y"))
    elif labels.dtype == object and not all(
        isinstance(label, str | bytes) or label % 1 == 0 for label in _present(labels)
    ):
        raise InputError("Unknown label type: each label must be a name or a whole number")
    return labels


def _present(labels: np.ndarray) -> np.ndarray:
    if (missing := pd.isna(labels)).any():
        raise InputError(f"example {missing.argmax() + 1} has no label")
    return labels
