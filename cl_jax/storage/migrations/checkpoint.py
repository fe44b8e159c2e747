"""The steps from each released format of a checkpoint's record and arrays to the next.

The releases summed in stages on the device, kept a solution for each regulariser, and gave all classes one prior.
"""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np

from cl_jax.errors import InputError
from cl_jax.storage.files import Content, read_json
from cl_jax.storage.migrations.experiment import current_config, current_input_spec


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


Arrays = dict[str, np.ndarray]

CANDIDATES = re.compile(r"(.*state/(?:ncm|slda|fecam|ranpac)/)candidates/")
SHARPNESSES = 2.0 ** np.arange(-14, 16, 0.25)
SHARPNESS = "shared/body/sharpness"
PROBE = "run/learner/shared/body/probe"


def current_head_arrays(arrays: Arrays, record: Content) -> Arrays:
    """Return the arrays of a checkpoint as they are laid out today. The record's cursor may be moved back.

    Raises:
        ValueError: if the sums hold part of a task, so that the checkpoint before it has to be taken.
    """
    states = {match[1] for match in map(CANDIDATES.match, arrays) if match}
    if not states:
        return arrays
    arrays = dict(arrays)
    for state in states:  # The best epoch's learner may be stored beside the run's.
        _convert_state(arrays, state)

    # The optimiser's moments have the body's arrays too.
    counts = arrays[f"{min(states)}sums/counts"]
    for name in list(arrays):
        if name.endswith(SHARPNESS):
            arrays[name.removesuffix("sharpness") + "solution/log_priors"] = np.zeros_like(counts)
    return _before_any_sum_of_the_task(arrays, record["cursor"])


def _convert_state(arrays: Arrays, state: str) -> None:
    """Keep only the chosen candidate, and make up evidence for it that a few examples cannot overturn."""
    choice = int(arrays[f"{state}choice"])
    candidates = {name: arrays.pop(name) for name in list(arrays) if name.startswith(f"{state}candidates/")}
    if f"{state}spread/means" in arrays:
        arrays[f"{state}spread/solution/means"] = arrays.pop(f"{state}spread/means")
    else:
        for name, stacked in candidates.items():
            arrays[name.replace("/candidates/", "/spread/solution/")] = stacked[choice]
        arrays[f"{state}spread/solution/log_priors"] = np.zeros_like(arrays[f"{state}sums/counts"])

    sharpness = arrays[state.rpartition("state/")[0] + SHARPNESS]
    tested = arrays[f"{state}held_out"].astype(np.float32)
    is_other = np.arange(len(next(iter(candidates.values())))) != choice
    distances = np.log2(SHARPNESSES / sharpness) ** 2 + is_other[:, None]
    arrays[f"{state}evidence"] = (-0.05 * tested * distances).astype(np.float32)
    arrays[f"{state}sharpness"] = sharpness
    arrays[f"{state}held_out"] = tested


def _before_any_sum_of_the_task(arrays: Arrays, cursor: Content) -> Arrays:
    """Empty the sums of an unfinished first task, and move the cursor to where they begin."""
    is_adapting = cursor["task"] == 0 and PROBE in arrays
    if cursor["stage"] == 0 and (is_adapting or cursor["batch"] == 0):
        return arrays
    if cursor["task"] > 0:
        raise ValueError("its sums hold part of a task")
    cursor.update(stage=int(is_adapting), batch=0)
    emptied = {name: array for name, array in arrays.items() if not name.startswith("scratch")}
    for name, array in emptied.items():
        if re.match(r"run/learner/state/\w+/(sums/|lost/|held_out|evidence)", name):
            emptied[name] = np.zeros_like(array)
    return emptied
