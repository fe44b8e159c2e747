"""The steps from each released format of a checkpoint's record to the next."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.errors import InputError
from cl_jax.storage.files import Content, read_json
from cl_jax.storage.migrations.input_spec import current_input_spec
from cl_jax.storage.migrations.settings import current_config


def _mark_finished_tasks(record: Content, path: Path) -> Content:
    """Format 1 has no checksum either, so only a figure that cannot be shows damage."""
    if not all(0 <= share <= 1 for row in record["record"].get("accuracy", []) for share in np.ravel(row)):
        raise ValueError("an accuracy is not between 0 and 1")
    at = record["cursor"]
    serves = at["task"] > 0 and at["stage"] == at["batch"] == 0 and not at["plateau"]
    return record | {"serves": serves, "about": _from_results(path, at["task"]) if serves else None}


def _from_results(path: Path, learned: int) -> Content | None:
    """Format 1 has what predicting needs only in its results."""
    with suppress(InputError, StopIteration):
        folder = next(parent for parent in path.parents if parent.name == "checkpoints").parent
        results, place = read_json(folder / "results.json"), path.parents[2].relative_to(folder).as_posix()
        tasks = next(
            run["tasks"] for run, own in zip(results["runs"], results["checkpoints"], strict=True) if own == place
        )
        if len(tasks) == learned:
            spec = current_input_spec(results["preprocessing"], folder)
            return {"config": results["config"], "custom": results["custom"], "preprocessing": spec, "tasks": tasks}
    return None


def _complete_about(record: Content, path: Path) -> Content:
    if not (about := record["about"]):
        return record
    spec = current_input_spec(about["preprocessing"], path)
    return record | {"about": about | {"preprocessing": spec, "config": current_config(about["config"])}}


def _add_settings_of_format_4(record: Content, path: Path) -> Content:
    """A language model's checkpoint holds no settings."""
    if not (about := record.get("about")):
        return record
    return record | {"about": about | {"config": current_config(about["config"])}}


STEPS = (_mark_finished_tasks, _complete_about, _add_settings_of_format_4)
