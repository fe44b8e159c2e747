"""Learning the sources that a run has not learned yet, with the scores before and after each."""

import hashlib
import logging
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple

import jax

from cl_jax.errors import InputError
from cl_jax.experiment.job.signals import deferring_signals
from cl_jax.experiment.progress import Display
from cl_jax.files import Content
from cl_jax.language.batching import grouped
from cl_jax.language.folder import LanguageFolder, serving_adapters
from cl_jax.language.loop import Saving, TaskLoop, language_trainer
from cl_jax.language.pretrained import Pretrained
from cl_jax.language.request import LanguageRequest, task_lengths
from cl_jax.language.scoring import base_samples, score
from cl_jax.language.sources import Example, TextTask
from cl_jax.ops.trees import Params
from cl_jax.report.terminal import printable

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
) -> Content:
    """Return the record, which has an entry for each finished task. The caller holds the folder's lock."""
    stored = folder.checkpoints.latest()
    record: Content = stored.record["record"] if stored else {"tasks": []}
    new = _not_yet_learned(tasks, record["tasks"], folder.path, appends)
    if general and folder.manifest and folder.manifest[GENERAL]["content"] != _content(general):
        raise InputError(f"{folder.path} scores general loss on other text: leave out --general, or give another --out")
    if not new:
        return record
    if stored and not stored.record["serves"] and stored.record["learning"] != new[0].fingerprint:
        log.warning("another source was begun and never finished: what was learned of it is dropped")
        stored = folder.checkpoints.serving()
    for task in new:
        _announce(task, request, pretrained)
    trainer, base = language_trainer(request.method, pretrained), pretrained.weights()
    if not folder.manifest:
        _begin(request, pretrained, base, folder, general)
    at_hand = {task.fingerprint: task.test for task in tasks if isinstance(task, TextTask)}
    tests = [at_hand.get(own["fingerprint"]) or folder.kept(own["fingerprint"]) for own in record["tasks"]]
    general, first, scored = general or folder.kept(GENERAL), len(tests), partial(score, pretrained, base)

    with deferring_signals() as stop, closing(Display()) as display:
        saving = Saving(folder.checkpoints, request.launch.checkpoint_every, stop)
        display.expect(None, len(new))
        for number, task in enumerate(new, first):
            label = f"{request.settings['method']}: task {number} ({number + 1}/{first + len(new)})"
            display.show(label)
            if not stored or stored.record["serves"]:
                record["before"] = scored(serving_adapters(stored) if stored else {}, task.test)._asdict()
                record["base_loss"] = record.get("base_loss") or scored({}, general).loss
            loop, started = TaskLoop(trainer, pretrained, base, task, number, stored), time.perf_counter()
            loop.run(saving, record, partial(_show_progress, display, label, number - first))
            adapters = jax.block_until_ready(loop.adapters())
            entry = task.facts() | {"before": record.pop("before"), "training_seconds": time.perf_counter() - started}
            tests.append(task.test)
            after = [scored(adapters, examples)._asdict() for examples in tests]
            record["tasks"].append(entry | {"after": after, "general_loss": scored(adapters, general).loss})
            folder.keep(task.fingerprint, task.test)
            folder.checkpoints.save(stored := loop.checkpoint(record, adapters))
            display.write_line(f"{label} done: loss {after[-1]['loss']:.3f}")
    return record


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


def _announce(task: TextTask, request: LanguageRequest, pretrained: Pretrained) -> None:
    """Say what was read, and refuse a task whose longest batch cannot fit."""
    print(printable(task.describe(pretrained.longest)), file=sys.stderr)
    size = request.config.batch_size
    longest = grouped(task.train, size)[-1]
    pretrained.check_memory(pretrained.model.sizes, size * longest.length, size * longest.scored)
    for key, limit in task_lengths(request.settings).items():
        if (longer := sum(length > limit for length in task.lengths())) > len(task.train) / 2:
            log.warning(f"{longer:,} examples of {task.name} are longer than {key}, so it will be poorly protected")


def _begin(
    request: LanguageRequest, pretrained: Pretrained, base: Params, folder: LanguageFolder, general: list[Example]
) -> None:
    examples = general or base_samples(pretrained, base)
    tokens = sum(int(example.scored.sum()) for example in examples)
    about = {"name": PurePath(request.general).name, "content": _content(general), "tokens": tokens}
    folder.keep(GENERAL, examples)
    folder.record({"settings": request.settings, "backbone": pretrained.identity, GENERAL: about})


def _show_progress(display: Display, label: str, tasks_done: int, batch: int, batches: int) -> None:
    display.advance(None, tasks_done + batch / batches)
    display.show(f"{label}, batch {batch} of {batches}")


def _content(examples: list[Example]) -> str:
    return hashlib.sha256(b"".join(example.ids.tobytes() for example in examples)).hexdigest()[:24]
