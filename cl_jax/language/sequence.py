"""Learning the sources that a run has not learned yet, with the scores before and after each."""

import hashlib
import logging
import sys
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

import jax

from cl_jax.errors import InputError
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.loop import Saving, TaskLoop, check_memory, language_trainer
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.request import BATCH_SETTINGS, LanguageRequest, task_lengths
from cl_jax.language.scoring import base_samples, score
from cl_jax.language.sources import TextTask
from cl_jax.ops.trees import Params
from cl_jax.pretrained.tokenizer import Example
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import deferring_signals
from cl_jax.storage.files import Content
from cl_jax.storage.migrations.language import first_fingerprint, is_first_format

GENERAL = "general"

log = logging.getLogger("cl_jax")


class Gone(NamedTuple):
    """A source that no longer exists, or that a Python caller gave as None."""

    name: str
    is_none: bool


def learn_sequence(
    request: LanguageRequest,
    pretrained: Pretrained,
    folder: LanguageFolder,
    tasks: list[TextTask | Gone],
    general: list[Example],
    appends: bool,
    today: str,
) -> Content:
    """Return the record, which has an entry for each finished task. The caller holds the folder's lock."""
    stored = folder.checkpoints.latest()
    record: Content = stored.record["record"] if stored else {"tasks": []}
    is_source_of = partial(_is_source_of, pretrained, folder)
    new = _not_yet_learned(tasks, record["tasks"], is_source_of, folder.path, appends)
    if general and folder.manifest and folder.manifest[GENERAL]["content"] != _content(general):
        raise InputError(f"{folder.path} scores general loss on other text: leave out --general, or give another --out")
    batches = {key: request.settings[key] for key in BATCH_SETTINGS}
    has_other_batches = bool(folder.manifest) and not batches.items() <= folder.manifest["settings"].items()
    if not new:
        if has_other_batches:
            raise InputError(f"{folder.path} has learned all this with another batch size: give another --out")
        return record

    trainer = language_trainer(request.method, pretrained)
    first = len(record["tasks"])
    for number, task in enumerate(new, first):
        _announce(task, request, pretrained)
        check_memory(trainer, pretrained, task, number)
    base = pretrained.weights()
    at_hand = {task.source.fingerprint: task.test for task in tasks if isinstance(task, TextTask)}
    tests = [at_hand.get(entry["fingerprint"]) or folder.kept(entry["fingerprint"]) for entry in record["tasks"]]
    if stored and not stored.record["serves"]:
        is_same_source = is_source_of(new[0], stored.record["learning"])
        if has_other_batches or not is_same_source:
            cause = "with another batch size" if is_same_source else "from another source"
            log.warning(f"a task was begun {cause}, and never finished: what was learned of it is dropped")
            folder.checkpoints.keep_finished()
            stored = folder.checkpoints.serving()
    _begin(request, pretrained, base, folder, general, new, today)
    general = general or folder.kept(GENERAL)
    scored = partial(score, pretrained, base)

    with deferring_signals() as stop, closing(Display()) as display:
        saving = Saving(folder.checkpoints, request.launch.checkpoint_every, stop)
        display.expect(None, len(new))
        for number, task in enumerate(new, first):
            label = f"{request.settings['method']}: task {number} ({number + 1}/{first + len(new)})"
            display.show(label)
            if not stored or stored.record["serves"]:
                record["before"] = scored(serving_adapters(stored) if stored else {}, task.test)._asdict()
                record["base_loss"] = record.get("base_loss") or scored({}, general).loss
            loop = TaskLoop(trainer, pretrained, base, task, number, stored)
            loop.run(saving, record, partial(_show_progress, display, label, number - first))
            adapters = jax.block_until_ready(loop.adapters())
            entry = task.facts() | {"before": record.pop("before"), "training_seconds": loop.seconds}
            tests.append(task.test)
            after = [scored(adapters, examples)._asdict() for examples in tests]
            record["tasks"].append(entry | {"after": after, "general_loss": scored(adapters, general).loss})
            folder.keep(task.source.fingerprint, task.test)
            stored = loop.checkpoint(record, adapters)
            folder.checkpoints.save(stored)
            display.write_line(f"{label} done: loss {after[-1]['loss']:.3f}")
    return record


def _is_source_of(pretrained: Pretrained, folder: LanguageFolder, task: TextTask, fingerprint: str) -> bool:
    """Return whether the task is the one that the folder knows by this fingerprint."""
    if is_first_format(folder.manifest, fingerprint):
        return first_fingerprint(task.source, pretrained.verbatim_tokenizer, pretrained.longest) == fingerprint
    return task.source.fingerprint == fingerprint


def _not_yet_learned(
    tasks: list[TextTask | Gone],
    learned: list[Content],
    is_source_of: Callable[[TextTask, str], bool],
    path: Path,
    appends: bool,
) -> list[TextTask]:
    """Return the tasks that remain to be learned. A source that has been learned may be gone by now."""
    if not appends and len(tasks) < len(learned):
        raise InputError(f"{path} holds a run of {len(learned)} tasks, not {len(tasks)}: use `learn`, or another --out")
    new: list[TextTask] = []
    for number, task in enumerate(tasks):
        is_earlier = not appends and number < len(learned)
        if isinstance(task, Gone):
            if not (is_earlier and (task.is_none or PurePath(task.name).name == learned[number]["name"])):
                raise InputError(f"{task.name} does not exist")
        elif is_earlier:
            if not is_source_of(task, learned[number]["fingerprint"]):
                raise InputError(
                    f"{task.name} is not what {path} learned as task {number}: use `learn`, or another --out"
                )
        else:
            matches = [is_source_of(task, entry["fingerprint"]) for entry in learned]
            matches += [task.source.fingerprint == other.source.fingerprint for other in new]
            if appends and any(matches):
                log.info(f"{task.name} is skipped: it holds the same examples as task {matches.index(True)}")
            else:
                new.append(task)
    return new


def _announce(task: TextTask, request: LanguageRequest, pretrained: Pretrained) -> None:
    print(task.describe(pretrained.tokenizer, pretrained.longest), file=sys.stderr)
    for key, limit in task_lengths(request.settings).items():
        longer = sum(length > limit for length in task.lengths())
        if longer > len(task.train) / 2:
            log.warning(f"{longer:,} examples of {task.name} are longer than {key}, so it will be poorly protected")


def _begin(
    request: LanguageRequest,
    pretrained: Pretrained,
    base: Params,
    folder: LanguageFolder,
    general: list[Example],
    new: list[TextTask],
    today: str,
) -> None:
    """Record all that a later command needs to resume these tasks on the same tokens."""
    dates = {task.source.fingerprint: today for task in new} | folder.manifest.get("dates", {})
    columns = request.columns if request.columns.names() else folder.columns
    changes = {"settings": request.settings, "backbone": pretrained.identity, "dates": dates, "columns": columns}
    if not folder.manifest:
        examples = general or base_samples(pretrained, base)
        folder.keep(GENERAL, examples)
        changes[GENERAL] = {
            "name": PurePath(request.general).name,
            "content": _content(general),
            "tokens": sum(int(example.scored.sum()) for example in examples),
            "date": today,
            "verbatim": False,
        }
    folder.record(changes)


def _show_progress(display: Display, label: str, tasks_done: int, batch: int, batches: int) -> None:
    display.advance(None, tasks_done + batch / batches)
    display.show(f"{label}, batch {batch} of {batches}")


def _content(examples: list[Example]) -> str:
    return hashlib.sha256(b"".join(example.ids.tobytes() for example in examples)).hexdigest()[:24]
