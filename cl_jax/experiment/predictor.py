"""The predictor of a run's last finished task, which also loads while later tasks train or after they have failed."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.config.code import is_code, model_settings
from cl_jax.config.parsing import first_values, parse_choices
from cl_jax.config.schema import LAUNCH, Config
from cl_jax.config.setting import Settings
from cl_jax.core.composition import Combination
from cl_jax.data.preprocessing.factory import preprocessor_for
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.preprocessing.table_features import TableFeatures
from cl_jax.data.preprocessing.values import table_texts
from cl_jax.data.readers.images import Decoder
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import Table, is_table
from cl_jax.data.sources import read_input_table
from cl_jax.errors import InputError, logged_notes
from cl_jax.experiment.accuracy import deploy
from cl_jax.experiment.backbone import backbone_of, check_filters
from cl_jax.experiment.build import build_trainer, state_shapes
from cl_jax.experiment.defaults import check_candidate
from cl_jax.experiment.folder import RunFolder, finish_commit
from cl_jax.experiment.request import KNOWN
from cl_jax.experiment.user_code import UserCode
from cl_jax.methods.names import build_method, method_name, method_settings, parts_of
from cl_jax.ops.calibration import sharpened
from cl_jax.pretrained.encoder import Encoder, as_pictures
from cl_jax.serving.predictor import BATCH, Prediction, Predictor, TaskId
from cl_jax.storage.checkpoints import Checkpoint, Checkpoints, check_place
from cl_jax.storage.files import Content, NewerFormat, is_present, read_json
from cl_jax.storage.folder import open_folder
from cl_jax.storage.stored_arrays import restored
from cl_jax.training.device_data import DeviceData
from cl_jax.training.network import Network
from cl_jax.training.predicting import Served, serve
from cl_jax.training.state import TrainerState, blank_state

TABLE_CHUNK = 4096
STATIC = {"static": True}
DEVICE_TABLES = ("mean", "deviation", "permutations", "class_ids", "target_scale")

log = logging.getLogger("cl_jax")


class Calibration(NamedTuple):
    """What a run has measured on its validation examples after its last task."""

    sharpness: float = 1.0  # The sharpness is one over the temperature.
    threshold: float | None = None  # An input is declined if its novelty is above the threshold.


class Outcome(NamedTuple):
    """The prediction for one example. Its `novelty` is None unless it was asked for."""

    outputs: np.ndarray
    task: int
    novelty: float | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class ExperimentPredictor(Predictor):
    """The network of an experiment's last finished task."""

    _method: Combination
    _data: DeviceData
    _state: TrainerState
    _network: Network = dataclasses.field(metadata=STATIC)
    _names: tuple[tuple[str, ...], ...] = dataclasses.field(metadata=STATIC)  # Each task names its outputs.
    _calibration: Calibration = dataclasses.field(metadata=STATIC)

    @property
    def num_tasks(self) -> int:
        """The number of tasks that the network has learned."""
        return len(self._names)

    @property
    def has_threshold(self) -> bool:
        return self._calibration.threshold is not None

    def class_names(self, task: int | None = -1) -> list[str]:
        if task is not None and task >= 0:
            self._check_task(task)
            return list(self._names[task])
        joined = []
        for names in zip(*self._names, strict=True):
            distinct = dict.fromkeys(name for name in names if name)
            joined.append("|".join(distinct))
        return joined

    def encode(self, inputs: Any) -> Any:
        config = self.config
        if not self.spec.columns and not config.text:
            return super().encode(inputs)
        with logged_notes() as notes:
            if is_table(inputs):
                return self._encode_table(read_input_table(BATCH, inputs, self.spec.schema, config), notes)
            if not config.text:
                raise InputError("this run matches columns by name: pass a data frame, or the path of a table")
            if isinstance(inputs, str) or not all(isinstance(text, str) for text in inputs):
                raise InputError("the inputs must be a list of texts, or a data frame")
            return self._encode_texts(BATCH, list(inputs), notes)

    def encode_examples(self, name: str, examples: Table | np.ndarray, notes: list[str]) -> Iterator[np.ndarray]:
        """Yield each row of a table, each example of an array, or each of an array of image files, encoded.

        Unlike `encode`, it checks and resizes the examples as training does, and so cannot be traced.
        """
        if isinstance(examples, Table):
            yield from self._encode_table(examples, notes)
            return
        are_files = examples.dtype == object
        decoder = self.spec.decoder.for_source(examples) if are_files else self.spec.decoder
        if self.backbone:
            pictures = as_pictures(name, examples, self.config, notes)
            limits = Limits(self.config.data.max_gb)
            encoded, _ = Encoder(self.backbone).encode(name, pictures, decoder, limits, remember=False)
            yield from (encoded[row] for row in range(len(encoded)))
        elif are_files:
            for file in examples:
                yield from self._encode_array(str(file), decoder.read(file)[None], notes, decoded=True)
        else:
            yield from self._encode_array(name, examples, notes, decoded=False)

    def predict_encoded(self, encoded: Any, task: TaskId = None) -> Prediction:
        outputs, tasks, _ = self._serve(encoded, task)
        outputs = sharpened(outputs, self._calibration.sharpness)
        expected = self._network.problem.objective._expected(outputs)
        return Prediction(self._data.in_own_units(expected, tasks.clip(0)), tasks)

    def novelty_encoded(self, encoded: Any, task: TaskId = None) -> jax.Array:
        if self._calibration.threshold is None:
            raise InputError(
                "this model has no threshold for unknown inputs. A run of classes takes one when its last task ends, "
                "and it holds only for the run's own settings"
            )
        return self._serve(encoded, task).novelty - self._calibration.threshold

    def predict_batch(
        self, encoded: Sequence[np.ndarray] | np.ndarray, size: int, task: int | None, with_novelty: bool = False
    ) -> list[Outcome]:
        """Predict on up to `size` encoded examples. They are padded to that size, so that all batches compile once."""
        batch = np.asarray(encoded, dtype=self._data.mean.dtype)
        padded = np.resize(batch, (size, *batch.shape[1:]))
        prediction, novelties = jax.device_get(_predict_with_novelty(self, padded, task, with_novelty))
        outcomes = []
        for row in range(len(batch)):
            novelty = float(novelties[row]) if with_novelty else None
            outcomes.append(Outcome(prediction.probabilities[row], int(prediction.task[row]), novelty))
        return outcomes

    def table_features(self) -> TableFeatures | None:
        return preprocessor_for(self.spec).table_features() if self.spec.columns else None

    def with_text(self, columns: str) -> Self:
        """Return the same predictor, which takes a table's texts from these columns."""
        config = self.config.changed({"text": columns})
        return dataclasses.replace(self, config=config)

    def _encode_table(self, table: Table, notes: list[str]) -> np.ndarray:
        if self.config.text:
            return self._encode_texts(table.name, table_texts(table, self.config.text), notes)
        if not self.spec.columns:
            raise InputError(f"this run did not learn from a table, so it takes no {table.name}")
        checked = preprocessor_for(self.spec).read(table.name, table, notes, "predict")
        features = np.empty((checked.size, *self.spec.shape), np.float32)
        for start in range(0, checked.size, TABLE_CHUNK):  # The preprocessor gives float64, which is twice as large.
            rows = np.arange(start, min(start + TABLE_CHUNK, checked.size))
            features[rows] = checked.features(rows)
        return features

    def _encode_texts(self, name: str, texts: Any, notes: list[str]) -> np.ndarray:
        assert self.backbone
        encoder = Encoder(self.backbone)
        notes += encoder.notes_on_cuts(name, texts)
        encoded, _ = encoder.encode(name, texts, Decoder(), remember=False)
        return encoded

    def _encode_array(self, name: str, examples: np.ndarray, notes: list[str], decoded: bool) -> Iterator[np.ndarray]:
        encoded = self.spec.read(name, examples, notes, decoded)
        self.spec.check_scale(name, encoded)
        return (encoded[row] for row in range(len(encoded)))

    def _serve(self, encoded: Any, task: TaskId) -> Served:
        if isinstance(task, int | np.integer):
            self._check_task(task)
        given = None if task is None else jnp.asarray(task)
        inputs = self._data.normalise(self.spec.pad(jnp.asarray(encoded)), given)
        return serve(self._network, self._method, self._state, inputs, given, self.num_tasks)

    def _check_task(self, task: int | np.integer) -> None:
        if not 0 <= task < self.num_tasks:
            raise InputError(f"the run has learned tasks 0 to {self.num_tasks - 1}, not {task}")


@partial(jax.jit, static_argnames="with_novelty")
def _predict_with_novelty(
    predictor: Predictor, encoded: jax.Array, task: TaskId, with_novelty: bool
) -> tuple[Prediction, jax.Array | None]:
    """Compute the prediction and the novelty in one program, so that they share their forward pass."""
    prediction = predictor.predict_encoded(encoded, task)
    novelty = predictor.novelty_encoded(encoded, task) if with_novelty else None
    return prediction, novelty


def load_experiment(
    folder: Path,
    custom: UserCode,
    seed: int | None,
    changes: Mapping[str, Any],
    method_named: str = "",
    model_named: str = "",
) -> ExperimentPredictor:
    """Return the predictor of a run's last finished task.

    Args:
        folder: the run's folder, or that of one of its methods.
        custom: the user's own model and methods, as objects.
        seed: the seed whose network predicts, or None for the first.
        changes: new values for settings that act only after training.
        method_named: the `--method`, which is needed if it names the user's code.
        model_named: the `--model`, likewise.
    """
    checkpoint = _last_finished(folder, seed)
    about = checkpoint.record["about"]
    num_tasks = checkpoint.record["cursor"]["task"]
    spec = InputSpec.from_stored(about["preprocessing"])
    _check_code_is_given(folder, about, custom, method_named, model_named)
    config = _changed_config(about["config"] | {"model": model_named, "augment": ()}, changes)
    if num_tasks < config.tasks:
        log.warning(f"{folder} has finished {num_tasks} of its {config.tasks} tasks, and predicts with those")
    check_candidate(config, spec.padded_shape)

    tables: dict[str, Any] = {name: checkpoint.arrays.get(f"tables/{name}") for name in DEVICE_TABLES}
    data = jax.device_put(DeviceData(**tables))
    capacity, num_outputs = data.class_ids.shape
    method = build_method(config.method, config.parameters, custom.strategies)
    backbone = backbone_of(config, spec, folder)
    check_filters(backbone, spec, folder)
    trainer = build_trainer(method, config, custom.with_adapters(backbone), num_outputs, spec)
    network = trainer.network(capacity)

    template = {"run": {"learner": state_shapes(trainer, capacity).learner}}
    learner = restored(template, checkpoint.arrays)["run"]["learner"]
    state = blank_state(jax.random.key(0), data.class_ids >= 0)._replace(learner=learner)
    state = jax.device_put(trainer.seek(state, num_tasks - 1, ended=True))

    # The calibration was measured with the run's own settings, so it does not hold for others.
    calibration = {} if changes else checkpoint.record["record"].get("calibration", {})
    return ExperimentPredictor(
        backbone=backbone,
        spec=spec,
        config=config,
        _method=method,
        _data=data,
        _state=deploy(network, data.devices, method, state),
        _network=network,
        _names=tuple(_output_names(task, num_outputs) for task in about["tasks"][:num_tasks]),
        _calibration=Calibration(**calibration),
    )


def _output_names(task: Content, num_outputs: int) -> tuple[str, ...]:
    """Return the class of each output in a task, or an empty name where the task does not use the output."""
    names = dict(zip(task["outputs"], task["classes"], strict=True))
    return tuple(names.get(output, "") for output in range(num_outputs))


def _last_finished(folder: Path, seed: int | None) -> Checkpoint:
    """Return a seed's checkpoint of its last finished task."""
    check_place(folder)
    finish_commit(folder)
    results = _read_results(folder)
    places = _checkpoint_places(folder, results)
    if seed is None:
        seed = next(iter(places))
    if seed not in places:
        raise InputError(f"{folder} has the seeds {' '.join(map(str, places))}, not {seed}")

    tasks_by_seed = {run["seed"]: run["tasks"] for run in results.get("runs", [])}
    num_reported = len(tasks_by_seed.get(seed, []))
    checkpoint = Checkpoints(folder / places[seed]).serving()
    if checkpoint and checkpoint.record["about"] and checkpoint.record["cursor"]["task"] >= num_reported:
        return checkpoint
    state = "no intact checkpoint of its finished tasks" if num_reported else "finished no task yet"
    raise InputError(f"{folder} has {state}: run its training command again")


def _read_results(folder: Path) -> Content:
    """Return the run's results, or nothing if they are missing or damaged."""
    path = folder / "results.json"
    try:
        return read_json(path)
    except NewerFormat:
        raise
    except InputError as error:
        if is_present(path):
            log.warning(f"{error}; the run's training command writes it again")
        return {}


def _checkpoint_places(folder: Path, results: Content) -> dict[int, str]:
    """Return where each seed's checkpoints lie. Only results can say which candidate of a sweep was chosen."""
    if results:
        return {run["seed"]: place for run, place in zip(results["runs"], results["checkpoints"], strict=True)}
    inner_runs = sorted([*folder.glob("*/results.json"), *folder.glob("*/checkpoints")])
    if inner_runs:
        raise InputError(f"{folder} holds several runs: name one, such as {inner_runs[0].parent}")
    if any(folder.glob("checkpoints/candidate-*")):
        raise InputError(f"{folder} holds a sweep that has not chosen yet: run its training command again")

    # One method of a comparison has its manifest in the folder above.
    home = folder if open_folder(folder).product else folder.parent
    stored = RunFolder(home).stored if open_folder(home).product else None
    if not stored:
        raise InputError(f"{folder} holds no run: it has no results.json and no manifest")
    return {seed: f"checkpoints/seed-{seed}" for seed in stored.config.seeds}


def _check_code_is_given(folder: Path, about: Content, custom: UserCode, method: str, model: str) -> None:
    """Refuse a caller who does not bring the code that the run trained with. A folder never causes an import."""
    trained_method = about["config"]["method"]
    trained_parts = set(parts_of(trained_method))
    given_parts = set(parts_of(method_name(method))) if method else set()
    code_parts = set(filter(is_code, trained_parts))
    if not code_parts <= given_parts <= trained_parts:
        advice = f"pass --method {trained_method}, or method= to cl_jax.load"
        raise InputError(f"{folder} was trained with {trained_method}: {advice}")

    trained_model = about["config"].get("model")
    if model and not trained_model and "model" not in about["custom"]:
        raise InputError(f"{folder} was not trained with a model of your own: leave out --model, or model=")
    if trained_model and not custom.model and not model:
        advice = f"pass --model {trained_model}, or model= to cl_jax.load"
        raise InputError(f"{folder} was trained with your own model: {advice}")

    missing = about["custom"].keys() - custom.describe().keys()
    missing -= {"optimizer", "augment"}  # Only training needs these.
    if model:
        missing.discard("model")
    if missing:
        raise InputError(f"{folder} was trained with your own {min(missing)}: pass that to cl_jax.load too")


def _changed_config(stored: Settings, changes: Mapping[str, Any]) -> Config:
    """Return the run's settings with the `changes`, which may touch only what acts after training."""
    known = {**KNOWN, **method_settings(stored["method"]), **model_settings(stored["model"])}
    settings = {key: setting.default for key, setting in known.items() if key not in LAUNCH}
    trained_with = {key: value for key, value in stored.items() if key in settings}
    settings |= first_values(parse_choices(trained_with, known))

    parts = build_method(stored["method"], settings).parts
    adjustable = [f"{part.name}.{field}" for part in parts for field in part.adjustable]
    for key, values in parse_choices(changes, known).items():
        if key not in adjustable or len(values) > 1:
            others = f"only {' and '.join(adjustable)} take a new value" if adjustable else "no setting can change"
            raise InputError(f"cannot set {key}: after this run's training, {others}")
        settings[key] = values[0]
    return Config.of(settings | {"method": stored["method"]})
