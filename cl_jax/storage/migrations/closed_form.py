"""Bringing the arrays of a closed-form head in a released checkpoint into the present layout.

The releases summed in stages on the device, kept a solution for each regulariser, and gave all classes one prior.
"""

import re

import numpy as np

from cl_jax.storage.files import Content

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
