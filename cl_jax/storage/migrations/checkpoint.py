"""The steps from each released format of a checkpoint's record to the next."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.errors import InputError
from cl_jax.storage.files import Content, read_json
from cl_jax.storage.migrations.input_spec import current_input_spec
from cl_jax.storage.migrations.settings import current_config


def _to_format_2(record: Content, path: Path) -> Content:
    """Mark the checkpoints that end a task, and give them what predicting needs."""
    # Format 1 has no checksum, so only an impossible figure shows damage.
    for row in record["record"].get("accuracy", []):
        if not all(0 <= share <= 1 for share in np.ravel(row)):
            raise ValueError("an accuracy is not between 0 and 1")
    cursor = record["cursor"]
    serves = cursor["task"] > 0 and cursor["stage"] == cursor["batch"] == 0 and not cursor["plateau"]
    about = None
    if serves:
        with suppress(InputError):
            about = _about_from_results(path, cursor["task"])
    return record | {"serves": serves, "about": about}


def _about_from_results(path: Path, learned: int) -> Content | None:
    """Return what predicting needs, which format 1 has only in the results of a run of exactly so many tasks."""
    folders = [parent.parent for parent in path.parents if parent.name == "checkpoints"]
    if not folders:
        return None
    folder = folders[0]
    results = read_json(folder / "results.json")
    place = path.parents[2].relative_to(folder).as_posix()
    if place not in results["checkpoints"]:
        return None
    tasks = results["runs"][results["checkpoints"].index(place)]["tasks"]
    if len(tasks) != learned:
        return None
    spec = current_input_spec(results["preprocessing"], folder)
    return {"config": results["config"], "custom": results["custom"], "preprocessing": spec, "tasks": tasks}


def _to_format_3(record: Content, path: Path) -> Content:
    """Complete the preprocessing and the settings."""
    about = record["about"]
    if not about:
        return record
    spec = current_input_spec(about["preprocessing"], path)
    return record | {"about": about | {"preprocessing": spec, "config": current_config(about["config"])}}


def _to_format_4(record: Content, path: Path) -> Content:
    """Give experiments and language models the same cursor, and complete an experiment's settings."""
    if "step" in record["cursor"]:
        return _with_cursor_of_language_model(record)
    record = _with_cursor_of_experiment(record)
    if about := record["about"]:
        record["about"] = about | {"config": current_config(about["config"])}
    return record


def _with_cursor_of_experiment(record: Content) -> Content:
    """Move the schedule's state and a stream's visit out of the cursor."""
    cursor = dict(record["cursor"])
    moved = {
        "plateau": cursor.pop("plateau") or {"rate": 0.0},
        "epoch_loss": cursor.pop("epoch_loss", 0.0),
        "visit": cursor.pop("visit", 0),
    }
    return record | moved | {"cursor": cursor}


def _with_cursor_of_language_model(record: Content) -> Content:
    """Turn the count of a stage's steps into a cursor, and an `Average`'s mean into the stage's scratch."""
    old = record["cursor"]
    cursor = {"task": len(record["record"]["tasks"]), "stage": old["stage"], "epoch": 0, "batch": old["step"]}
    arrays = []
    for name, checksum in record["arrays"]:
        is_mean = name.split("/")[0] == "mean"
        arrays.append([name.replace("mean", "scratch", 1) if is_mean else name, checksum])
    return record | {"cursor": cursor, "arrays": arrays}


STEPS = (_to_format_2, _to_format_3, _to_format_4)
