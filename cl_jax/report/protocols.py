"""Finding stored results, and sorting them into groups that may be compared."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cl_jax.config.parsing import typed
from cl_jax.config.schema import GENERAL
from cl_jax.errors import InputError
from cl_jax.report.series import Series, series_of
from cl_jax.storage.files import read_json
from cl_jax.storage.migrations.results import current_results

NEEDED = {"method", "config", "runs", "sources", "custom", "cost", "sweep"}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Runs with the same data, tasks, model and schedule."""

    settings: dict[str, Any]
    series: list[Series]


def read_protocols(folders: Sequence[Path]) -> list[Protocol]:
    groups: dict[str, list[dict[str, Any]]] = {}
    for path in dict.fromkeys(path.resolve() for folder in folders for path in _results_files(folder)):
        results = read_json(path)
        if "general" in results:
            raise InputError(f"{path} holds a language model's results: its training command prints them again")
        if missing := NEEDED - results.keys():
            raise InputError(f"{path} is damaged, or is not a cl_jax file: it lacks '{min(missing)}'")
        results = current_results(results, path.parent)
        protocol = {key: value for key, value in _protocol(results).items() if key != "data"}  # The content counts.
        groups.setdefault(json.dumps(protocol, sort_keys=True), []).append(results)
    return [Protocol(_protocol(group[0]), _labelled(_pool_seeds(group))) for group in groups.values()]


def as_text(value: Any) -> str:
    return typed(tuple(value) if isinstance(value, list) else value)


def _results_files(folder: Path) -> list[Path]:
    files = [folder] if folder.is_file() else [*folder.glob("results.json"), *sorted(folder.glob("*/results.json"))]
    if not files:
        raise InputError(f"{folder} holds no finished run: it has no results.json")
    return files


def _protocol(results: dict[str, Any]) -> dict[str, Any]:
    ignored = {"method", "seeds", "reference", "data.max_gb", "data.resident_gb", "data.reader", "data.calibrate"}
    # These act on the data's content, which is compared by its fingerprints.
    ignored |= {"data.kind", "data.pixel_range", "data.merge_names", "data.show_examples", "encoding"}
    own_model = "model" in results["custom"] or results["config"].get("model")
    ignored |= set() if own_model or "resnet" in results["config"]["model.kind"] else {"train.keep_statistics"}
    settings = {key: value for key, value in results["config"].items() if key in GENERAL and key not in ignored}
    own = {f"own {key}": value for key, value in results["custom"].items() if key != "strategies"}
    return settings | own | {"content": " ".join(fingerprint[:8] for fingerprint in results["sources"])}


def _method_settings(results: dict[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in results["config"].items() if key not in GENERAL}
    return settings | {"strategies": results["custom"].get("strategies"), "reference": results["config"]["reference"]}


def _pool_seeds(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Runs that differ only in their seeds are one experiment. A seed that occurs twice counts once."""
    pooled: dict[str, dict[str, Any]] = {}
    for results in group:
        key = json.dumps([results["method"], _method_settings(results)], sort_keys=True)
        target = pooled.setdefault(key, results | {"runs": [], "cost": []})
        for run, cost in zip(results["runs"], results["cost"], strict=True):
            if run["seed"] not in (known["seed"] for known in target["runs"]):
                target["runs"].append(run)
                target["cost"].append(cost)
    return list(pooled.values())


def _labelled(group: list[dict[str, Any]]) -> list[Series]:
    """Where a method occurs twice, its labels name the settings that differ."""
    series = []
    for results in group:
        others = [_method_settings(other) for other in group if other["method"] == results["method"]]
        own = _method_settings(results).items()
        differing = [
            f"{key}={as_text(value)}" for key, value in own if any(other.get(key) != value for other in others)
        ]
        series += series_of(results, " ".join([results["method"], *differing]))
    return series
