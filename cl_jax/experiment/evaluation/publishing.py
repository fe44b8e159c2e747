"""Writing a method's results, and what stands of those that are already there."""

import json
from pathlib import Path
from typing import Any

from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.experiment.references import training_settings
from cl_jax.files import NewerFormat, read_json, write_json
from cl_jax.storage.hosts import is_leader, together
from cl_jax.storage.migrations.results import current_results

RESULTS, FIGURE = "results.json", "accuracy.png"


def previous_results(folder: Path) -> dict[str, Any] | None:
    try:
        return current_results(read_json(folder / RESULTS), folder)
    except NewerFormat:
        raise
    except (InputError, KeyError):  # They are missing or damaged, and the checkpoints can write them again.
        return None


def reported_references(previous: dict[str, Any] | None, config: Config, seed: int) -> list[list[float] | None]:
    """Return the references in earlier results. None of them hold if a sweep now chooses other training settings."""
    if not previous or not _same_settings(previous["config"], training_settings(config)):
        return []
    rows: list[Any] = next((run["joint_accuracy"] for run in previous["runs"] if run["seed"] == seed), [])
    return [None if row[0] is None else row[: last + 1] for last, row in enumerate(rows)]


def _same_settings(stored: Settings, settings: Settings) -> bool:
    old, new = json.loads(json.dumps([stored, settings]))  # JSON makes lists of tuples.
    return all(old.get(key) == value for key, value in new.items())


def _agrees(old: Any, new: Any) -> bool:
    """Figures that a later release adds are no change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(key in new and _agrees(value, new[key]) for key, value in old.items())
    return bool(old == new)


def publish(results: dict[str, Any], previous: dict[str, Any] | None, folder: Path) -> dict[str, Any]:
    """Results that have not changed stay as they were written, with the versions that made them."""
    unchanged = (
        previous
        and _same_settings(previous["config"], results["config"])
        and len(previous["runs"]) == len(results["runs"])
        and all(map(_agrees, previous["runs"], results["runs"]))
    )
    with together():  # No process leaves before the files are written.
        if is_leader() and not (unchanged and (folder / FIGURE).exists()):
            from cl_jax.report.figures import save_run_figure

            save_run_figure(results, folder / FIGURE)
            write_json(folder / RESULTS, results)
    return previous if previous and unchanged else results
