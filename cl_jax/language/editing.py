"""Taking a task out of a language model's folder, and taking a change back."""

from collections.abc import Sequence
from pathlib import Path

from cl_jax.errors import InputError
from cl_jax.language.folder import LanguageFolder
from cl_jax.language.results import write_results
from cl_jax.language.router import RouterFit
from cl_jax.language.tuned_model import find_task, open_pretrained, prompt_encoder
from cl_jax.storage.checkpoints import Checkpoint


def drop_tasks(path: Path, names: Sequence[str], erases: bool = False) -> str:
    """Make the model what it would be without these tasks, and return what was done, in words.

    If it `erases`, the older versions go too, since they hold the tasks' adapters.
    """
    folder = LanguageFolder(path)
    record = folder.finished().record["record"]
    if "adapters" not in record:
        method = folder.facts["settings"]["method"]
        raise InputError(f"{method} mixes all tasks in one adapter, so none can be dropped. `undo` takes back the last")
    dropped = {find_task(name, [task["task"] for task in record["tasks"]]) for name in names}
    entries = [entry for entry in record["adapters"] if entry["task"] not in dropped]
    if not entries:
        raise InputError(f"no task would be left: delete {path} instead")
    if folder.unfinished():
        raise InputError(f"{path} has an unfinished task: run its command again, or drop it with `undo`")

    places = [place for place, task in enumerate(record["tasks"]) if task["task"] not in dropped]
    tasks = []
    for last in places:
        task = record["tasks"][last]
        tasks.append(task | {"after": [task["after"][place] for place in places if place <= last]})
    record |= {"tasks": tasks, "adapters": entries}
    record["tasks"][-1]["is_outdated"] = True

    encoder = prompt_encoder(folder, open_pretrained(folder))
    router = RouterFit(encoder, record["samples"]["prompts"], list(map(folder.read_share, entries))).router
    summary = f"dropped {', '.join(sorted(dropped))}"
    with folder.changing(forgets=erases):
        folder.commit_edit(Checkpoint(router.arrays(), {"record": record}), summary, erases)
        write_results(folder)
    consequence = "No version holds it any more." if erases else "`undo` brings it back; --erase would not allow that."
    return f"The model has {summary}. {consequence}"


def undo(path: Path) -> str:
    """Drop a task that is unfinished, or else take back the last change. Return what was done, in words."""
    folder = LanguageFolder(path)
    with folder.changing():
        if folder.unfinished():
            folder.drop_unfinished()
            return "Dropped the task that was begun and never finished."
        entry = folder.take_back_change()
        write_results(folder)
    return f"Took back change {entry['number']}, {entry['action']}: {entry['summary']}."
