"""The main command for one closed-form head on the user's own data.

It leaves a classifier that has learned every row. The results come from a second classifier, which learns task after
task without the test examples, and is then thrown away.
"""

import copy
import dataclasses
import hashlib
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tomli_w

from cl_jax.classifier import folder as folders
from cl_jax.classifier.from_experiment import repeats_experiment
from cl_jax.classifier.inputs.backbone import BackboneInputs, Encoded
from cl_jax.classifier.learning import with_options
from cl_jax.classifier.model import Model
from cl_jax.classifier.options import SETTINGS, config_of, new_model, untrained_like
from cl_jax.classifier.sources import Labelled, read_labelled
from cl_jax.config.parsing import as_tables, first_values
from cl_jax.config.schema import LAUNCH, Config
from cl_jax.config.setting import Settings
from cl_jax.data.names import class_names
from cl_jax.data.preprocessing.input_spec import InputSpec
from cl_jax.data.readers.tables import Table
from cl_jax.data.tasks.corpus import Corpus
from cl_jax.data.tasks.curriculum import Task, make_curriculum
from cl_jax.data.tasks.source import Source, groups_of, labelled_source
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.backbone import with_default_head
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.defaults import method_choices, shared_config
from cl_jax.experiment.description import describe_sources
from cl_jax.experiment.folder import RunFolder, default_path
from cl_jax.experiment.kept import is_gone
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import previous_results, publish, seed_results
from cl_jax.heads.choosing import HEADS
from cl_jax.methods.names import METHOD_SETTINGS
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import Content, replacing, sealed
from cl_jax.storage.folder import open_folder


class Read(NamedTuple):
    """One source. Its examples are numbered from 0, and those of its own `test` split come after them."""

    train: Labelled
    test: Labelled | None
    digests: np.ndarray
    notes: list[str]

    def taken(self, numbers: np.ndarray) -> Labelled:
        count = len(self.train.labels)
        (name, x, labels), rows = (
            (self.test, numbers - count) if self.test and numbers[0] >= count else (self.train, numbers)
        )
        if isinstance(x, Encoded):
            return Labelled(name, Encoded(x.digests[rows], x.features[rows]), labels[rows])
        return Labelled(name, x.taken(rows) if isinstance(x, Table) else x[rows], labels[rows])


def numbered_corpus(sources: list[Read], config: Config) -> Corpus:
    """The examples' numbers stand in for the examples, so the tasks are drawn as in any experiment."""
    numbered: list[Source] = []
    for source in (_numbered(own, config) for own in sources):
        known = [name for earlier in numbered for name in earlier.classes]
        names = class_names(source.classes, known, config.data.merge_names)
        numbered.append(dataclasses.replace(source, classes=tuple(names.values())))
    return Corpus.of(numbered, [source.fingerprint() for source in numbered], InputSpec("features", (1,)))


def tested_in_turn(model: Model, sources: list[Read], corpus: Corpus, tasks: list[Task], class_weight: Any) -> Content:
    """Teach the model the tasks, and return the record from which a run's results are made."""
    accuracy = []
    for last, task in enumerate(tasks):
        model.learn(*sources[task.source].taken(corpus.pool[task.train.rows][:, 0]), [], is_event=True)
        pairs = []  # For each task so far, the true and the predicted class of each test example.
        for earlier in tasks[: last + 1]:
            name, x, labels = sources[earlier.source].taken(corpus.pool[earlier.test.rows][:, 0])
            predicted = model.classes.predicted[
                model.predict(name, x, [], model.biases(class_weight))[0].argmax(axis=1)
            ]
            pairs.append(np.stack([model.classes.with_labels(name, labels, [])[1], predicted], axis=1))
        accuracy.append([float(np.mean(own[:, 0] == own[:, 1])) for own in pairs])
    confusions = sorted(Counter(map(tuple, np.concatenate(pairs).tolist())).items())
    classes = {"names": [*map(str, model.classes.labels)], "confusions": [[*pair, n] for pair, n in confusions]}
    blank = [None] * len(tasks)
    record = {"accuracy": accuracy, "accuracy_before": blank, "untrained_accuracy": blank, "classes": classes}
    return record | {"parameters": model.head.sums.totals.size, "history": [], "diagnostics": {}}


def _numbered(read: Read, config: Config) -> Source:
    arrays = {"x_train": np.arange(count := len(read.digests))[:, None], "y_train": read.train.labels}
    if read.test:
        arrays |= {"x_test": count + np.arange(len(read.test.labels))[:, None], "y_test": read.test.labels}
    source = labelled_source(read.train.name, arrays, config, groups_of(read.digests), read.notes)
    return dataclasses.replace(source, content=hashlib.sha256(read.digests.tobytes()).hexdigest())


# With any of these, the request is about a protocol, a network or its test examples, and so an ordinary experiment.
EXPERIMENTAL = (
    *("model", "backbone.rank", "metric", "augment", "jobs", "slurm", "task_order", "task_sizes"),
    *("data.classes_per_task", "data.train_per_task", "data.show_examples"),
)


def classifier_folder(request: Request, custom: Custom) -> Path | None:
    """Return the folder if the request makes or continues a classifier, and None if it is an ordinary experiment."""
    out, suits = request.launch.out, custom == Custom() and _suits_classifier(request)
    if out and open_folder(path := Path(out).expanduser()).product == "classifier":
        if not suits:
            raise InputError(f"{path} holds a classifier, and this is another experiment: give another --out")
        return path
    if not suits:
        return None
    path = Path(out).expanduser() if out else default_path(with_default_head(request), shared_config(request))
    if open_folder(path).product != "classifier" and RunFolder(path, request).manifest:
        return None
    is_named = out or open_folder(path).product == "classifier" or _head(request)
    return path if is_named else path.with_name(f"classifier-{path.name.partition('-')[2]}")


def run_classifier(folder: Path, request: Request, origins: Sequence[Any] | None = None) -> Content:
    """Return the results. `origins` stand in for the names in the `data` setting, where Python brings arrays."""
    given = {key: values[0] for key, values in request.choices(request.methods[0]).items()}
    flags = {"backbone": given.get("backbone"), "text": given.get("text"), "head": _head(request)}
    config = shared_config(request).changed({"scenario": "class", "data.valid_share": 0.0})
    if not config.data.test_share:
        raise InputError("data.test_share=0 leaves nothing to test on: `learn` holds out no data, and cross-validates")
    found: Content = {}

    def apply(stored: folders.Stored | None) -> folders.Change | None:
        options = with_options(folder, stored, flags, {key: given[key] for key in SETTINGS if key in given})
        run = _Run(folder, options, config, stored.model if stored else None, request.launch.dry_run)
        for name, origin in zip(config.data.sources, origins or config.data.sources, strict=True):
            run.read(name, origin, request.launch.data_dir)
        found["results"] = run.results(request)
        if not (run.model and run.learned):
            return None
        summary = "; ".join(f"{source['name']}: {source['summary']}" for source in run.learned)
        return folders.Change(folders.Stored(run.model, options), "learn", summary, {"sources": run.learned})

    folders.change(folder, apply)
    if request.launch.dry_run:
        return {}
    try:
        _write_settings(folder, given)
        previous = previous_results(folder)
        if not (results := found["results"] or previous):
            raise InputError(f"every source is gone, and {folder} has no results: use `evaluate`")
        return publish(results, previous, folder)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}. Fix that, and run the same command") from error


@dataclasses.dataclass
class _Run:
    folder: Path
    options: Content
    config: Config
    model: Model | None
    is_dry: bool
    learned: list[Content] = dataclasses.field(default_factory=list)  # What the history will say of each new source.
    tested: list[Read] = dataclasses.field(default_factory=list)
    has_gone: bool = False
    start: Model | None = None  # Once a source is gone, the tests begin from the stored model, and not from nothing.

    def read(self, name: str, origin: Any, data_dir: str) -> None:
        """Read a source, and let the stored model learn all of it unless it has."""
        earlier = [own for entry in open_folder(self.folder).history for own in entry.get("sources", [])]
        is_known = any(own["name"] == Path(name).name for own in earlier)
        if self.model and (origin is None or (is_gone(origin) and (is_known or self.model.unrecorded))):
            self.has_gone, self.tested, self.start = True, [], None
            return None
        if origin is None:
            raise InputError(f"{name} is None, which may only stand for a task that the run has learned")
        notes: list[str] = []
        source, test = read_labelled(name, origin, self.model, config_of(self.options), notes, data_dir)
        model = self.model = self.model or new_model(name, source.x, self.options, notes, picks_backbone=False)
        if self.is_dry:
            model.inputs = model.inputs.grown(name, source.x, notes)
        else:
            if isinstance(model.inputs, BackboneInputs):
                source = source._replace(x=model.inputs.encoded(name, source.x, notes, "learn"))
                test = test and test._replace(x=model.inputs.encoded(name, test.x, notes, "predict"))
            if model.unrecorded and repeats_experiment(self.folder, model, source):
                return self.read(name, None, data_dir)
            before = self.start or (copy.deepcopy(model) if self.has_gone else None)
            learned = model.learn(*source, notes, skipped={own["digest"] for own in earlier})
            is_new, namesakes = learned.skipped < len(source.labels), [Path(n).name for n in self.config.data.sources]
            if is_new and is_known and namesakes.count(Path(name).name) == 1:
                raise InputError(f"the content of {name} has changed since {self.folder} learned it: use `learn`")
            if self.has_gone and not is_new:
                return None  # The stored model has learned this source's test examples, so it cannot be tested on them.
            self.start, self.learned = before, self.learned + [learned.facts(Path(name).name)] * is_new
        return self.tested.append(Read(source, test, model.inputs.read(name, source.x, [], "forget").digests(), notes))

    def results(self, request: Request) -> Content:
        if not (self.model and self.tested):
            return {}
        config = self.config.changed({"tasks": len(self.tested)} if len(self.config.data.sources) > 1 else {})
        corpus, seed, method = numbered_corpus(self.tested, config), config.seeds[0], self.model.head.name
        tasks = make_curriculum(corpus, config, seed).tasks
        lines = ["Input:", *(f"  {own}" for own in self.model.inputs.describe()), describe_sources(corpus, tasks, seed)]
        lines.append("The stored classifier also learns the examples that are held out for these results.")
        lines += ["Earlier sources are gone, so only the new ones are tested."] * self.has_gone
        if self.is_dry or self.learned:
            print("\n".join(lines), file=sys.stdout if self.is_dry else sys.stderr)
        if self.is_dry:
            return {}
        started, model = time.perf_counter(), self.start or untrained_like(self.model, self.options)
        record = tested_in_turn(model, self.tested, corpus, tasks, self.options["class_weight"])
        cost = {"training_seconds": time.perf_counter() - started, "state_bytes": model.head.sums.grams.nbytes}
        joint = [None] * len(tasks) if config.reference == "none" else record["accuracy"]
        chosen = first_values(method_choices(request, request.methods[0], config, ()))
        chosen = {key: value for key, value in chosen.items() if key not in METHOD_SETTINGS or key.startswith(method)}
        chosen |= {"method": method, "data": [Path(source.train.name).name for source in self.tested]}
        results: Content = {"method": method, "config": chosen, "versions": versions(), "sources": corpus.fingerprints}
        results |= {"runs": [seed_results(seed, tasks, record, joint, config)], "cost": [cost]}
        return sealed(results | {"sweep": [], "charts": [], "mistakes": [], "custom": {}})


def _suits_classifier(request: Request) -> bool:
    (method, *others), choices = request.methods, request.choices(request.methods[0])
    is_single = not others and len(request.config.seeds) == 1 and all(len(own) == 1 for own in choices.values())
    has_no_task = choices.get("scenario", ["class"]) == ["class"] and request.config.stream.kind == "none"
    is_plain = request.config.objective == "classification" and not any(
        request.common.get(key, [0])[0] for key in EXPERIMENTAL
    )
    return bool(request.config.data.sources) and method in HEADS and is_single and has_no_task and is_plain


def _head(request: Request) -> str | None:
    """A backbone's default method stands for the classifier's own default, unless one of its settings is given."""
    return request.methods[0] if request.common.keys() & {"method", *METHOD_SETTINGS} else None


def _write_settings(folder: Path, given: Settings) -> None:
    """Write what `--config` needs to repeat the command. The paths are relative, so they give no user's name away."""
    names = [
        name if name.startswith("tfds:") or not Path(name).is_absolute() else os.path.relpath(name)
        for name in given["data"]
    ]
    settings = {
        key: [value] for key, value in (given | {"data": tuple(names)}).items() if key not in LAUNCH.keys() - {"method"}
    }
    with replacing(folder / "settings.toml") as file:
        file.write(tomli_w.dumps({"format": 1} | as_tables(settings)).encode())
