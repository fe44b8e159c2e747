"""`cl_jax.Classifier`: the classifier behind scikit-learn's interface."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.metrics import accuracy_score
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from cl_jax.classifier import store
from cl_jax.classifier.classes import Label
from cl_jax.classifier.config import ClassifierConfig, ClassWeight, check_probability_settings
from cl_jax.classifier.editing import edit_classes, forget_sources
from cl_jax.classifier.evaluation import evaluate_examples, read_test_examples
from cl_jax.classifier.learning import learn_examples, learn_source
from cl_jax.classifier.model import DECLINED, ClassifierModel, new_model
from cl_jax.classifier.summary import default_page, page_path, write_summary
from cl_jax.config.setting import column_names
from cl_jax.data.names import column_key
from cl_jax.data.preprocessing.checks import encode_labels
from cl_jax.data.preprocessing.plain_arrays import are_images
from cl_jax.data.readers.images import image_source, is_image
from cl_jax.data.readers.tables import is_table, read_table
from cl_jax.data.sources import Labelled
from cl_jax.errors import InputError, logged_notes
from cl_jax.storage.folder import open_folder

Location = str | os.PathLike[str]

log = logging.getLogger("cl_jax")


class _Visit(NamedTuple):
    """How things stood when a classifier was last loaded from a folder or saved to it.

    Attributes:
        file: the file of the folder's latest version.
        forgets: how often the classifier had forgotten examples.
    """

    file: str
    forgets: int


class Classifier(ClassifierMixin, BaseEstimator):
    """A classifier that learns from whatever arrives, and can be corrected exactly.

    After any sequence of learning, forgetting and editing, it is the model that one `fit` on the remaining data would
    give. Only a table's model also depends a little on the order of its rows. It stores sums over its examples and a
    short digest of each, and no copy of one. Sums are not anonymous, so keep it as confidential as its data.

    `X` is a list of texts or images, an array, or a data frame. An image is a path, a file's bytes, an open file or a
    Pillow image. `learn` and `evaluate` also read files, as the commands do. The methods that change the model do so
    in place, and return it; a folder changes only by `save` and `undo`.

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
    _folder: Path | None = None  # The model was last loaded from here, or saved here.
    _has_unsaved_changes = False
    _forgets = 0
    _first_columns: tuple[Any, ...] = ()  # They are spelled as in the first data frame.

    def __init__(
        self,
        backbone: str | None = None,
        *,
        head: str | None = None,
        text: str | Sequence[str] | None = None,
        class_weight: ClassWeight = None,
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
    def class_count_(self) -> np.ndarray:
        """The number of examples that the model holds of each of the `classes_`."""
        return self._model().class_sizes.round().astype(int)

    @property
    def n_features_in_(self) -> int:
        """The number of a table's columns, or of an example's features."""
        return len(self._columns() or self._model().inputs.names)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns. It exists only if the model learned from a table whose columns have names."""
        columns = self._columns()
        if not columns or not all(isinstance(name, str) for name in self._first_columns):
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
        return self._fit(X, y, model=None)

    def partial_fit(self, X: Any, y: Any, classes: Any = None) -> Self:
        """Learn more examples `X` with the labels `y`, down to one. `classes` is not needed, and is ignored.

        A text or image that was learned before is skipped, or moves if its label is another. A table or array that
        repeats an earlier one adds only the rows that are new or have another label. A single row is always learned.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.partial_fit([[-9.0]], ["negative"]).classes_.tolist()
            ['high', 'low', 'negative']
        """
        return self._fit(X, y, getattr(self, "model_", None))

    def learn(self, *sources: Any, label: str | None = None, encoding: str | None = None) -> Self:
        """Learn labelled sources in turn, as the command `learn` does. Like `partial_fit`, it keeps what was learned.

        Args:
            *sources: each is a table's file, a data frame, a folder of images by class, or an `.npz` file.
            label: a table's column of classes. It is remembered among the `settings`.
            encoding: that of a table's file, if it is neither Unicode nor Windows-1252.

        Examples:
            >>> frame = pd.DataFrame({"weight": [1.0, 1.2, 30.0, 32.5], "animal": ["cat", "cat", "dog", "dog"]})
            >>> Classifier().learn(frame, label="animal").classes_.tolist()
            ['cat', 'dog']
        """
        if not sources:
            raise InputError("learn needs a source, such as a table's file")
        config = self._config().for_source(label, encoding)
        for source in sources:
            model = self._model_for(config) if hasattr(self, "model_") else None
            name, origin = _name_and_origin(source)
            with logged_notes() as notes:
                stored, _, lines = learn_source(model, config, name, origin, notes, self._folder)
            log.info("\n".join(lines))
            self._keep(stored.model)
        if label:
            self.settings = {**(self.settings or {}), "label": label}
        return self

    def forget(self, X: Any, y: Any) -> Self:
        """Remove examples `X` that were learned with the labels `y`. If one of them was not, nothing changes.

        Examples of a dropped class count as learned while a folder that the model came from or went to holds them.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.forget([[5.0], [5.2]], ["high", "high"]).classes_.tolist()
            ['low']
        """
        model = self._model()
        source = Labelled("X", self._checked_inputs(X, model), _checked_labels(y))
        with logged_notes() as notes:
            forget_sources(model, [source], notes, self._stored_models)
        self._forgets += 1
        return self._keep(model)

    def edit(self, rename: Mapping[Label, Label] | None = None, drop: Iterable[Label] = ()) -> Self:
        """Do what `rename` and `drop` do, in one step, as the command `edit` does.

        Examples:
            >>> model = Classifier().fit([[0.0], [5.0], [9.0]], ["cat", "dog", "wolf"])
            >>> model.edit(rename={"dog": "hound"}, drop=["wolf"]).classes_.tolist()
            ['cat', 'hound']
        """
        model = self._model()
        edit_classes(model, rename or {}, [drop] if isinstance(drop, str | int) else list(drop))
        return self._keep(model)

    def rename(self, names: Mapping[Label, Label]) -> Self:
        """Give classes new `names`, by their old ones. Classes that end with one name are merged.

        Examples:
            >>> model = Classifier().fit([[0.0], [5.0], [9.0]], ["cat", "dog", "wolf"])
            >>> model.rename({"wolf": "dog"}).classes_.tolist()
            ['cat', 'dog']
        """
        return self.edit(rename=names)

    def drop(self, classes: Iterable[Label]) -> Self:
        """Stop predicting these `classes`. Their rows stay in a shared matrix until you `forget` them.

        Examples:
            >>> model = Classifier().fit([[0.0], [5.0], [9.0]], ["cat", "dog", "wolf"])
            >>> model.drop(["wolf"]).predict([[9.0]]).tolist()
            ['dog']
        """
        return self.edit(drop=classes)

    def merge(self, other: "Classifier") -> Self:
        """Learn all that the `other` classifier has learned. Models of tables must be `shard`s of one model.

        Examples:
            >>> low = Classifier().fit([[0.0], [0.2]], ["low", "low"])
            >>> high = Classifier().fit([[5.0], [5.2]], ["high", "high"])
            >>> low.merge(high).predict([[0.1], [4.9]]).tolist()
            ['low', 'high']
        """
        model = self._model() if hasattr(self, "model_") else other._model().emptied()
        model.merge(other._model())
        self._visits = {**other._visits, **self._visits}
        self._forgets += other._forgets
        return self._keep(model)

    def shard(self) -> "Classifier":
        """Return an empty classifier that reads and scales its inputs like this one, so that the two can `merge`.

        From then on, neither of them decides a table's scales again.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> shard = model.shard().partial_fit([[-9.0]], ["negative"])
            >>> shard.classes_.tolist(), model.merge(shard).classes_.tolist()
            (['negative'], ['high', 'low', 'negative'])
        """
        return clone(self)._keep(self._model().emptied())

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest class of each example in `X`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.predict([[0.1], [4.9]]).tolist()
            ['low', 'high']
        """
        probabilities = self.predict_proba(X)
        return self.classes_[probabilities.argmax(axis=1)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of the examples `X`, as `[examples, classes]` in the order of `classes_`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> probabilities = model.predict_proba([[4.9]])
            >>> probabilities.shape, model.classes_[probabilities.argmax()]
            ((1, 2), 'high')
        """
        probabilities, _ = self._predict(X, with_novelty=False)
        return probabilities

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the examples `X`, each with its `sample_weight`. `y` may spell a class in any way.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.score([[0.1], [4.9]], ["Low", "high."])
            1.0
        """
        model = self._model()
        _, truth = encode_labels("y", _checked_labels(y), model.classes.names, model.merges_names, [])
        predicted = self.predict_proba(X).argmax(axis=1)
        return float(accuracy_score(truth, predicted, sample_weight=sample_weight))

    def evaluate(
        self,
        X: Any,
        y: Any = None,
        *,
        label: str | None = None,
        encoding: str | None = None,
        report: Location | None = None,
    ) -> dict[str, Any]:
        """Score the model on labelled examples, as the command `evaluate` does. It does not learn them.

        Args:
            X: the examples; or without `y`, a source as `learn` takes it.
            y: their labels.
            label: the source's column of classes, if it is not the remembered one.
            encoding: that of a table's file.
            report: an HTML file or a folder, for a page that also shows the worst mistakes.

        Returns:
            What `evaluate --json` prints: the `accuracy`, the number of `examples`, the precision and recall of all
            `classes`, the commonest `confusions`, and the `calibration_error`.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> figures = model.evaluate([[0.1], [4.9]], ["low", "low"])
            >>> figures["accuracy"], figures["confusions"]
            (0.5, [{'true': 'low', 'predicted': 'high', 'count': 1}])
        """
        config = self._config().for_source(label, encoding)
        stored = store.Stored(self._model_for(config), config)
        page = page_path(Path(report).expanduser(), "report") if report else None
        with logged_notes() as notes:
            if y is None:
                source = read_test_examples(stored, *_name_and_origin(X), notes)
            else:
                source = Labelled("X", self._checked_inputs(X, stored.model), _checked_labels(y))
            return evaluate_examples(stored, source, notes, page, self._title())

    def novelty(self, X: Any, decline: float = DECLINED) -> np.ndarray:
        """Return a score for each example in `X`. It is above 0 for about the share `decline` of known inputs.

        Examples:
            >>> X = np.linspace(0, 1, 40)[:, None]
            >>> model = Classifier().fit(X, X[:, 0] > 0.5)
            >>> (model.novelty([[0.4], [50.0]]) > 0).tolist()
            [False, True]
        """
        threshold = self._model().threshold(decline)
        _, novelty = self._predict(X, with_novelty=True)
        return novelty - threshold

    def warm(self) -> Self:
        """Load, solve and compile all that predicting needs, so that no request to a service has to wait for that.

        Examples:
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> model.warm().predict([[4.9]]).tolist()
            ['high']
        """
        self._model().warm()
        return self

    def save(self, folder: Location) -> Self:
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
        path = Path(folder).expanduser()
        stored = store.Stored(self._model(), self._config())
        visit = self._visits.get(path.resolve())
        has_forgotten = self._forgets > (visit.forgets if visit else 0)
        facts = {"has_forgotten": True} if has_forgotten else {}
        change = store.Change(stored, "save", "saved from Python", facts, removes_older=has_forgotten)
        file = store.replace(path, change, based_on=visit.file if visit else None)
        self._note_visit(path, file)
        return self

    @classmethod
    def load(cls, folder: Location) -> Self:
        """Return the latest version in the `folder`. Loading runs no code. `save` has an example."""
        return cls()._take_latest_version(Path(folder).expanduser())

    def history(self) -> list[dict[str, Any]]:
        """Return the changes to the folder that the model was last loaded from or saved to, oldest first.

        Each has its `number`, `time`, `action` and `summary`, the `examples` and `classes` after it, and whether that
        version `is_kept`. All that was done between two calls of `save` is one change. `undo` has an example.
        """
        keys = ("number", "time", "action", "summary", "examples", "classes")
        return [{key: entry.get(key) for key in keys} | {"is_kept": bool(entry["file"])} for entry in self._history()]

    def undo(self, past_forget: bool = False) -> Self:
        """Take back the last change in the model's folder, as the command `undo` does, and go back to that version.

        If the model has changes that are not saved, these count as the last change, and the folder stays as it is.

        Args:
            past_forget: whether to take back the change before a `forget`, which cannot be undone itself.

        Examples:
            >>> import tempfile
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     _ = model.save(folder).partial_fit([[-9.0]], ["negative"]).save(folder)
            ...     [change["classes"] for change in model.history()]
            ...     model.undo().classes_.tolist()
            [2, 3]
            ['high', 'low']
        """
        if self._folder is None:
            raise InputError("there is nothing to undo: only a model that was loaded or saved has older versions")
        visit = self._visits[self._folder]
        if self._forgets > visit.forgets:
            raise InputError("forget cannot be undone: learn the examples again")
        if not self._has_unsaved_changes:
            store.undo(self._folder, past_forget, based_on=visit.file)
        return self._take_latest_version(self._folder)

    def report(self, out: Location | None = None) -> Path:
        """Write a page with the classes, inputs, accuracy and history, as the command `report` does.

        Args:
            out: an HTML file, or a folder for `report.html`. By default it is the model's folder, or the working one.

        Returns:
            The page's path.

        Examples:
            >>> import tempfile
            >>> model = Classifier().fit([[0.0], [0.2], [5.0], [5.2]], ["low", "low", "high", "high"])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     "holds 4 example(s) of 2 class(es)" in model.report(folder).read_text()
            True
        """
        page = page_path(Path(out).expanduser(), "out") if out else default_page(self._folder or Path())
        write_summary(page, self._title(), self._model(), self._history())
        return page

    def export(self, file: Location, novelty: bool = True) -> Path:
        """Write the model as an ONNX `file` that runs without cl_jax, as the command `export` does. Return its path.

        Without `novelty`, the probabilities are its only output.
        """
        # These import JAX, which a table's model does not need for anything else.
        from cl_jax.classifier.predictor import classifier_predictor
        from cl_jax.export.writing import export_onnx

        path = Path(file).expanduser()
        export_onnx(classifier_predictor(self._model(), self._config()), path, with_novelty=novelty)
        return path

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _config(self) -> ClassifierConfig:
        """Return the parameters as a config, with the column of labels that the model has met."""
        config = ClassifierConfig.from_parameters(self.get_params())
        if not config.label and hasattr(self, "label_"):
            return config.changed({"label": self.label_})
        return config

    def _model(self) -> ClassifierModel:
        check_is_fitted(self, "model_")
        return self.model_

    def _model_for(self, config: ClassifierConfig) -> ClassifierModel:
        """Return the model, set to take a table's texts from the column that the config names."""
        model = self._model()
        if config.text:
            model.inputs = model.inputs.with_text(config.text)
        return model

    def _keep(self, model: ClassifierModel) -> Self:
        """Keep a model that is new or has changed."""
        self.model_ = model
        self._has_unsaved_changes = True
        return self

    def _take_latest_version(self, folder: Path) -> Self:
        """Replace the model and the parameters by those that a folder holds."""
        stored, history = store.load_with_history(folder)
        self.set_params(**stored.config.parameters())
        self.model_ = stored.model
        self.__dict__.pop("label_", None)
        self._forgets = max(self._forgets, int(store.has_forgotten(history)))
        self._note_visit(folder, store.latest_file(history))
        return self

    def _note_visit(self, folder: Path, file: str) -> None:
        self._folder = folder.resolve()
        self._visits = {**self._visits, self._folder: _Visit(file, self._forgets)}
        self._has_unsaved_changes = False

    def _history(self) -> list[dict[str, Any]]:
        return open_folder(self._folder).history if self._folder else []

    def _stored_models(self) -> Iterator[ClassifierModel]:
        """Yield the versions in each folder that the model has come from or gone to."""
        for folder in self._visits:
            yield from store.kept_models(folder, self._config().text)

    def _title(self) -> str:
        return self._folder.name if self._folder else type(self).__name__

    def _columns(self) -> list[str]:
        """Return the columns that the model learned from, in their first spelling, or none if it took no table."""
        inputs = self._model().inputs
        spellings = {column_key(str(name)): str(name) for name in self._first_columns}
        if inputs.kind == "table":
            return [spellings.get(column_key(field.name), field.name) for field in inputs.schema]
        if inputs.kind == "backbone":
            return list(spellings.values()) or column_names(self._config().text)
        return []

    def _fit(self, X: Any, y: Any, model: ClassifierModel | None) -> Self:
        """Learn the examples with this model, or with a new one."""
        check_probability_settings(self.class_weight, self.temperature)
        labels = _checked_labels(y)
        label_column = getattr(y, "name", None)
        source = Labelled("X", self._checked_inputs(X, model, label_column), labels)
        is_first = model is None
        with logged_notes() as notes:
            model = model or new_model("X", source.x, self._config(), notes)
            learned = learn_examples(model, source, notes, is_event=len(labels) == 1)
            if learned.skipped and not model.inputs.are_unique:
                notes.append(f"{learned.skipped:,} row(s) are skipped, since they repeat an earlier table")
        log.info("; ".join([learned.summary(), *learned.details()]))
        if is_first:
            self._first_columns = tuple(getattr(X, "column_names", getattr(X, "columns", ())))
        if isinstance(label_column, str) and not hasattr(self, "label_"):
            self.label_ = label_column
        return self._keep(model)

    def _predict(self, X: Any, with_novelty: bool) -> tuple[np.ndarray, np.ndarray]:
        model = self._model()
        check_probability_settings(self.class_weight, self.temperature)
        x = self._checked_inputs(X, model)
        with logged_notes() as notes:
            return model.predict("X", x, notes, model.biases(self.class_weight), with_novelty)

    def _checked_inputs(self, X: Any, model: ClassifierModel | None, label_column: Any = None) -> Any:
        """Return `X` as the model reads it: a table without its labels, a list of texts or images, or an array."""
        schema = model.inputs.schema if model else ()
        has_learned_arrays = model is not None and model.inputs.kind == "arrays" and not schema
        if hasattr(X, "columns") and not has_learned_arrays:
            table = read_table("X", X, [field.name for field in schema if field.inputs])
            label_columns = (label_column, getattr(self, "label_", None), (self.settings or {}).get("label"))
            return table.without(*(name for name in label_columns if isinstance(name, str)))
        if isinstance(X, str):
            raise InputError("X must be a list of examples, even if there is one")
        if is_image(X):
            X = [X]
        if isinstance(X, list | tuple):
            # An open file can be read only once, so it is read here.
            X = [image_source(example) if hasattr(example, "read") else example for example in X]
        takes_arrays = has_learned_arrays if model else not self.backbone
        if not takes_arrays or are_images(X):
            return X

        array = check_array(X, accept_sparse=True, allow_nd=True, estimator=self, input_name="X")
        if has_learned_arrays and array.ndim == 2 and array.shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {array.shape[1]} features, but {type(self).__name__} is expecting {self.n_features_in_} "
                "features as input"
            )
        return array


def _name_and_origin(source: Any) -> tuple[str, Any]:
    """Return what messages call a source, and the source as the readers take it."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), os.fspath(source)
    if is_table(source) or isinstance(source, Mapping):
        return "the data", source
    raise InputError(
        "a source is a path or a data frame, and holds its own labels. "
        "For examples X with labels y, call partial_fit(X, y) or evaluate(X, y)"
    )


def _checked_labels(y: Any) -> np.ndarray:
    """Return the labels as a vector of names or whole numbers. scikit-learn's checks expect some of these messages."""
    if y is None:
        raise InputError("Classifier requires y to be passed, but the target y is None")
    if isinstance(y, list) and len({type(label) for label in y}) > 1:
        y = np.array(y, object)  # NumPy would turn the numbers among texts into texts.
    labels = column_or_1d(y, warn=True)
    if labels.dtype.kind in "fc":
        check_classification_targets(check_array(labels, ensure_2d=False, input_name="y"))
    elif labels.dtype == object:
        is_missing = pd.isna(labels)
        if is_missing.any():
            raise InputError(f"example {is_missing.argmax() + 1} has no label")
        if not all(isinstance(label, str | bytes) or label % 1 == 0 for label in labels):
            raise InputError("Unknown label type: each label must be a name or a whole number")
    return labels
