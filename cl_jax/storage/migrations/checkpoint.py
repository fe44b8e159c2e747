"""The steps from each released format of a checkpoint's record to the next."""

from pathlib import Path

import numpy as np

from cl_jax.files import Content
from cl_jax.storage.migrations.input_spec import current_input_spec


def _mark_finished_tasks(record: Content, path: Path) -> Content:
    """Format 1 has no checksum either, so only a figure that cannot be shows damage."""
    if not all(0 <= share <= 1 for row in record["record"].get("accuracy", []) for share in np.ravel(row)):
        raise ValueError("an accuracy is not between 0 and 1")
    at = record["cursor"]
    return record | {"serves": at["task"] > 0 and at["stage"] == at["batch"] == 0 and not at["plateau"], "about": None}


def _add_schema(record: Content, path: Path) -> Content:
    if not (about := record["about"]):
        return record
    return record | {"about": about | {"preprocessing": current_input_spec(about["preprocessing"], path)}}


STEPS = (_mark_finished_tasks, _add_schema)
