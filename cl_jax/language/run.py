"""Running a language model's request: reading its sources, and writing its results once they are learned."""

import datetime
import hashlib
import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from cl_jax.core.strategy import Strategy
from cl_jax.data.readers.layouts import read_source
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.kept import is_gone
from cl_jax.experiment.results import versions
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.request import LanguageRequest, language_request
from cl_jax.language.sequence import GENERAL, Gone, learn_sequence
from cl_jax.language.sources import TextTask, encode_general, make_task, show_example
from cl_jax.pretrained.tokenizer import Example
from cl_jax.runtime.devices import Devices
from cl_jax.storage.files import Content, sealed, write_json


def run_language(
    given: Mapping[str, Any], origins: Sequence[Any], strategies: Sequence[Strategy] = (), appends: bool = False
) -> tuple[Content, Path]:
    """Return the results and their folder. The `origins` are all its sources, or only new ones if it `appends`."""
    if not origins:
        raise InputError("--objective language needs --data: a table of prompt and completion, JSON Lines, or a .txt")
    folder = LanguageFolder(_path(given, origins, strategies))
    request = language_request(given, folder.manifest.get("settings", {}), strategies)
    pretrained = Pretrained(request.config, Devices.first(request.launch.devices), folder.manifest.get("backbone", ()))
    today = datetime.datetime.now().isoformat(timespec="seconds")
    tasks = [_read(number, origin, request, pretrained, folder, today) for number, origin in enumerate(origins)]
    if not folder.manifest:
        request = language_request(given, {}, strategies, _usual_length(tasks))
    general = _read_general(request, pretrained, folder, today)
    if request.launch.dry_run:
        for task in tasks:
            if isinstance(task, Gone):
                if appends:
                    raise InputError(f"{task.name} does not exist")
                continue
            print(task.describe(pretrained.tokenizer, pretrained.longest))
            print(show_example(task.train[0], pretrained.tokenizer))
        return {}, folder.path
    try:
        with folder.folder.changing():
            record = learn_sequence(request, pretrained, folder, tasks, general, appends, today)
            results = _results(request, folder.manifest, record)
            write_json(folder.path / "results.json", results)
    except OSError as error:
        raise RunError(f"cannot write to {folder.path}: {error.strerror or error}. The same command resumes") from error
    return sealed(results), folder.path


def _path(given: Mapping[str, Any], origins: Sequence[Any], strategies: Sequence[Strategy]) -> Path:
    """The default name comes from all that may not change, so a command with more sources finds its run."""
    if given.get("out"):
        return Path(given["out"]).expanduser()
    request = language_request(given, {}, strategies)
    asked = sorted((key, value) for key, value in request.settings.items() if key in given)
    words = [
        request.settings["method"],
        PurePath(origins[0]).stem,
        hashlib.sha256(repr((asked, origins[0])).encode()).hexdigest()[:8],
    ]
    return Path("runs", re.sub(r"[^\w+-]", "_", "-".join(["language", *words])))


def _read(
    number: int, origin: Any, request: LanguageRequest, pretrained: Pretrained, folder: LanguageFolder, today: str
) -> TextTask | Gone:
    """Read a path, a data frame, or a mapping of `train` and `test` to those."""
    name = origin if isinstance(origin, str) else f"data[{number}]"
    if origin is None or (folder.manifest and is_gone(origin)):
        return Gone(name, origin is None)
    splits = origin if isinstance(origin, Mapping) else {"train": origin, "test": None}
    if splits.keys() != {"train", "test"}:
        raise InputError(f"{name} must be a path, a data frame, or a mapping of train and test to such")
    read = partial(read_source, name, encoding=request.encoding, named=request.columns, remembered=folder.columns)
    train = read(splits["train"])
    test = None if splits["test"] is None else read(splits["test"])
    date = folder.manifest.get("dates", {}).get(train.fingerprint, today)
    return make_task(train, test, pretrained.tokenizer, pretrained.longest, request.config, date)


def _read_general(
    request: LanguageRequest, pretrained: Pretrained, folder: LanguageFolder, today: str
) -> list[Example]:
    """Return the examples of `--general`, encoded as they were when the run began."""
    if not request.general:
        return []
    stored = folder.manifest.get(GENERAL, {"verbatim": False, "date": today})
    tokenizer = pretrained.verbatim_tokenizer if stored["verbatim"] else pretrained.tokenizer
    source = read_source(request.general, request.general, request.encoding)
    return encode_general(source, tokenizer, pretrained.longest, request.config.general_tokens, stored["date"] or today)


def _usual_length(tasks: list[TextTask | Gone]) -> int:
    """Return a length that holds nine in ten examples of each task."""
    lengths = (task.lengths() for task in tasks if isinstance(task, TextTask))
    return int(max((np.quantile(own, 0.9) for own in lengths if own), default=0))


def _results(request: LanguageRequest, manifest: Content, record: Content) -> Content:
    tasks = record["tasks"]
    run: Content = {
        "seed": request.config.seeds[0],
        "general_loss": [record["base_loss"], *(own["general_loss"] for own in tasks)],
    }
    run["tasks"] = [{key: own[key] for key in ("name", "n_train", "n_test", "held_out", "too_long")} for own in tasks]
    for key in ("loss", "exact"):
        run[key] = [[*(one[key] for one in own["after"]), *[None] * (len(tasks) - len(own["after"]))] for own in tasks]
        run[f"{key}_before"] = [own["before"][key] for own in tasks]
    general = {key: manifest[GENERAL][key] for key in ("name", "tokens")}
    cost = {"training_seconds": sum(own["training_seconds"] for own in tasks)}
    results = {"method": request.settings["method"], "config": request.settings | {"objective": "language"}}
    return results | {"versions": versions(), "runs": [run], GENERAL: general, "cost": [cost]}
