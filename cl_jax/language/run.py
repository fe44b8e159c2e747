"""Running a language model's request: reading its sources, learning the new ones, and writing the results."""

import hashlib
import logging
import re
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import jax
import numpy as np

from cl_jax.core.strategy import Strategy
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.evaluation.results import versions
from cl_jax.experiment.inputs.eval_cache import is_gone
from cl_jax.experiment.job.devices import Devices
from cl_jax.experiment.job.signals import deferring_signals
from cl_jax.experiment.progress import Display
from cl_jax.files import Content, sealed, write_json
from cl_jax.language.batching import grouped
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.loop import Saving, TaskLoop, language_trainer
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.request import LanguageRequest, language_request
from cl_jax.language.scoring import base_samples, score
from cl_jax.language.sources import Example, TextTask, read_general, read_task
from cl_jax.report.terminal import printable
from cl_jax.storage.lock import locked

GENERAL = "general"

log = logging.getLogger("cl_jax")


class Gone(NamedTuple):
    """A source that no longer exists, or that a Python caller gave as None."""

    name: str
    is_none: bool


def run_language(
    given: Mapping[str, Any], origins: Sequence[Any], strategies: Sequence[Strategy] = (), appends: bool = False
) -> tuple[Content, Path]:
    """Return the results and their folder. The `origins` are all its sources, or only new ones if it `appends`."""
    if not origins:
        raise InputError("--objective language needs --data: a table of prompt and completion, JSON Lines, or a .txt")
    folder = LanguageFolder(_path(given, origins, strategies))
    folder.check_unused()
    request = language_request(given, folder.manifest.get("settings", {}), strategies)
    pretrained = Pretrained(
        request.config, Devices.first(request.launch.devices), folder.manifest.get("backbone", ("", ""))
    )
    tasks = [_read(number, origin, request, pretrained, bool(folder.manifest)) for number, origin in enumerate(origins)]
    if not folder.manifest:
        request = language_request(given, {}, strategies, _usual_length(tasks))
    general = request.general and read_general(
        request.general, pretrained.tokeniser, pretrained.longest, request.config.general_tokens, request.encoding
    )
    if request.launch.dry_run:
        print("\n".join(printable(task.describe(pretrained.longest)) for task in tasks if isinstance(task, TextTask)))
        return {}, folder.path
    try:
        with locked(folder.path):
            if LanguageFolder(folder.path).manifest != folder.manifest:
                raise InputError(f"another process has just changed {folder.path}: try again")
            record = _learn(request, pretrained, folder, tasks, general or [], appends)
            results = _results(request, folder.manifest, record)
            write_json(folder.path / "results.json", results)
    except OSError as error:
        raise RunError(f"cannot write to {folder.path}: {error.strerror or error}. The same command resumes") from error
    return sealed(results), folder.path


def _learn(
    request: LanguageRequest,
    pretrained: Pretrained,
    folder: LanguageFolder,
    tasks: list[TextTask | Gone],
    general: list[Example],
    appends: bool,
) -> Content:
    """Return the record, which has an entry for each finished task."""
    stored = folder.checkpoints.latest()
    record: Content = stored.record["record"] if stored else {"tasks": []}
    new = _not_yet_learned(tasks, record["tasks"], folder.path, appends)
    if general and folder.manifest.get(GENERAL, {}).get("content", _content(general)) != _content(general):
        raise InputError(
            f"{folder.path} measures its general loss on other text: leave out --general, or give another --out"
        )
    if not new:
        return record
    if stored and not stored.record["serves"] and stored.record["learning"] != new[0].fingerprint:
        log.warning("another source was begun and never finished: what was learned of it is dropped")
        stored = folder.checkpoints.serving()
    for task in new:
        print(printable(task.describe(pretrained.longest)), file=sys.stderr)
        largest = grouped(task.train, request.config.batch_size)[-1]
        pretrained.check_memory(pretrained.model.sizes, *(request.config.batch_size * own for own in largest[1:]))
        _note_long_examples(task, request)
    trainer, base = language_trainer(request.method, pretrained), pretrained.weights()
    if not folder.manifest:
        about: Content = {"name": PurePath(request.general).name, "content": _content(general)}
        folder.keep(GENERAL, general := general or base_samples(pretrained, base))
        about["tokens"] = sum(int(example.scored.sum()) for example in general)
        folder.record({"settings": request.settings, "backbone": pretrained.identity, GENERAL: about})
    general, tests = folder.kept(GENERAL), [folder.kept(own["fingerprint"]) for own in record["tasks"]]

    with deferring_signals() as stop, closing(Display()) as display:
        saving, last = Saving(folder.checkpoints, request.launch.checkpoint_every, stop), len(tests) + len(new)
        display.expect(None, len(new))
        for number, task in enumerate(new, len(tests)):
            started, label = time.perf_counter(), f"{request.settings['method']}: task {number} ({number + 1}/{last})"
            display.show(label)
            if not stored or stored.record["serves"]:
                before = serving_adapters(stored) if stored else {}
                record["before"] = score(pretrained, base, before, task.test)._asdict()
                record["base_loss"] = record.get("base_loss") or score(pretrained, base, {}, general).loss

            def advanced(step: int, steps: int, label: str = label, done: int = number + len(new) - last) -> None:
                display.advance(None, done + step / steps)
                display.show(f"{label}, batch {step} of {steps}")

            loop, begun = TaskLoop(trainer, pretrained, base, task, number, stored), time.perf_counter()
            loop.run(saving, record, advanced)
            adapters, trained = jax.block_until_ready(loop.adapters()), time.perf_counter()
            folder.keep(task.fingerprint, task.test)
            tests.append(task.test)
            entry: Content = {
                "name": PurePath(task.name).name,
                "fingerprint": task.fingerprint,
                "too_long": task.too_long,
            }
            entry |= {"n_train": len(task.train), "n_test": len(task.test), "held_out": task.is_held_out}
            entry |= {
                "before": record.pop("before"),
                "after": [score(pretrained, base, adapters, own)._asdict() for own in tests],
            }
            entry["general_loss"] = score(pretrained, base, adapters, general).loss
            entry["cost"] = {"training_seconds": trained - begun, "seconds": time.perf_counter() - started}
            record["tasks"].append(entry)
            folder.checkpoints.save(stored := loop.checkpoint(record, adapters))
            display.write_line(f"{label} done: loss {entry['after'][-1]['loss']:.3f}")
    return record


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
    number: int, origin: Any, request: LanguageRequest, pretrained: Pretrained, may_be_gone: bool
) -> TextTask | Gone:
    name = origin if isinstance(origin, str) else f"data[{number}]"
    if origin is None or (may_be_gone and is_gone(origin)):
        return Gone(name, origin is None)
    return read_task(name, origin, pretrained.tokeniser, pretrained.longest, request.config, request.encoding)


def _not_yet_learned(tasks: list[TextTask | Gone], learned: list[Content], path: Path, appends: bool) -> list[TextTask]:
    """A source that has been learned may be gone by now."""
    known, new = [own["fingerprint"] for own in learned], list[TextTask]()
    if not appends and len(tasks) < len(learned):
        raise InputError(f"{path} holds a run of {len(learned)} tasks, not {len(tasks)}: use `learn`, or another --out")
    for number, task in enumerate(tasks):
        is_earlier = not appends and number < len(learned)
        if isinstance(task, Gone):
            if not (is_earlier and (task.is_none or PurePath(task.name).name == learned[number]["name"])):
                raise InputError(f"{task.name} does not exist")
        elif is_earlier and task.fingerprint != known[number]:
            raise InputError(f"{task.name} is not what {path} learned as task {number}: use `learn`, or another --out")
        elif appends and task.fingerprint in known:
            log.info(f"{task.name} is skipped: it holds the same examples as task {known.index(task.fingerprint)}")
        elif not is_earlier:
            new.append(task)
            known.append(task.fingerprint)
    return new


def _usual_length(tasks: list[TextTask | Gone]) -> int:
    """Return a length that holds nine in ten examples of each task. A plain text needs none, since any part will do."""
    lengths = (
        [len(own.ids) for own in task.train if not own.scored[1:].all()] for task in tasks if isinstance(task, TextTask)
    )
    return int(max((np.quantile(own, 0.9) for own in lengths if own), default=0))


def _note_long_examples(task: TextTask, request: LanguageRequest) -> None:
    """A method that rehearses rows of a fixed length cannot protect the ends of longer examples."""
    for key in (key for key in request.settings if key.endswith(".task_length")):
        pairs = [example for example in task.train if not example.scored[1:].all()]
        if (longer := sum(len(example.ids) > request.settings[key] for example in pairs)) > len(task.train) / 2:
            log.warning(
                f"{longer:,} examples of {task.name} are longer than {key}, so later tasks will protect it poorly"
            )


def _content(examples: list[Example]) -> str:
    return hashlib.sha256(b"".join(example.ids.tobytes() for example in examples)).hexdigest()[:24]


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
    results = {"method": request.settings["method"], "config": request.settings | {"objective": "language"}}
    return results | {"versions": versions(), "runs": [run], GENERAL: general, "cost": [[own["cost"] for own in tasks]]}
