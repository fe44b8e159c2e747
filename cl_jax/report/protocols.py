"""Reading stored results, and putting those together that may be compared."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from cl_jax.config.schema import GENERAL
from cl_jax.config.setting import Settings
from cl_jax.config.settings_file import SETTINGS_FILE, read_tables
from cl_jax.errors import InputError
from cl_jax.report.series import Series, as_text, series_of
from cl_jax.storage.files import Content, read_json
from cl_jax.storage.migrations.experiment import current_results

REQUIRED_KEYS = {"method", "config", "runs", "sources", "custom", "cost", "sweep"}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """Runs with the same data, tasks, model and schedule, which may therefore be compared."""

    settings: Settings
    series: list[Series]


def read_protocols(folders: Sequence[Path], title_of: Callable[[str], str]) -> list[Protocol]:
    """Read the results in these folders, and group them by their protocol. `title_of` gives a method's label."""
    paths = [path.resolve() for folder in folders for path in _results_files(folder)]
    groups: dict[str, list[Content]] = {}
    for path in dict.fromkeys(paths):
        results = _read_results(path)
        settings = _protocol_settings(results)
        settings.pop("data", None)  # The content of the data counts, and not its path.
        groups.setdefault(json.dumps(settings, sort_keys=True), []).append(results)

    protocols = []
    for group in groups.values():
        protocols.append(Protocol(_protocol_settings(group[0]), _labelled_series(_pool_seeds(group), title_of)))
    return protocols


def _results_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    found = sorted(folder.glob("*/results.json"))
    in_given_order = [folder / name / "results.json" for name in _method_folders(folder)]
    files = [*folder.glob("results.json"), *(path for path in in_given_order if path in found), *found]
    if not files:
        raise InputError(f"{folder} holds no finished run: it has no results.json")
    return files


def _method_folders(folder: Path) -> list[str]:
    """Return the names of a comparison's subfolders, in the order in which its command gave the methods."""
    with suppress(InputError):  # A report needs only the results.
        return [str(method).replace(":", ".") for method in read_tables(folder / SETTINGS_FILE).get("method", [])]
    return []


def _read_results(path: Path) -> Content:
    results = read_json(path)
    if "general" in results:
        raise InputError(f"{path} holds a language model's results, which join no comparison: report its folder alone")
    if missing := REQUIRED_KEYS - results.keys():
        raise InputError(f"{path} is damaged, or is not a cl_jax file: it lacks '{min(missing)}'")
    return current_results(results, path.parent)


def _protocol_settings(results: Content) -> Settings:
    """Return all that two runs must share to be compared."""
    config = results["config"]
    settings = {key: value for key, value in config.items() if key in GENERAL and GENERAL[key].in_protocol}
    may_have_batch_norm = "model" in results["custom"] or config.get("model") or "resnet" in config["model.kind"]
    if not may_have_batch_norm:
        settings.pop("train.keep_statistics", None)
    for part, description in results["custom"].items():
        if part != "strategies":
            settings[f"own {part}"] = description
    settings["content"] = " ".join(fingerprint[:8] for fingerprint in results["sources"])
    return settings


def _method_settings(results: Content) -> Settings:
    """Return all in which two runs of one method and protocol may differ, apart from their seeds."""
    settings = {key: value for key, value in results["config"].items() if key not in GENERAL}
    return settings | {"strategies": results["custom"].get("strategies"), "reference": results["config"]["reference"]}


def _pool_seeds(group: list[Content]) -> list[Content]:
    """Join the results that differ only in their seeds. A seed that occurs twice counts once."""
    pools: dict[str, Content] = {}
    for results in group:
        key = json.dumps([results["method"], _method_settings(results)], sort_keys=True)
        pool = pools.setdefault(key, results | {"runs": [], "cost": []})
        for run, cost in zip(results["runs"], results["cost"], strict=True):
            if all(run["seed"] != pooled["seed"] for pooled in pool["runs"]):
                pool["runs"].append(run)
                pool["cost"].append(cost)
    return list(pools.values())


def _labelled_series(group: list[Content], title_of: Callable[[str], str]) -> list[Series]:
    """Return the series of all the results. Where a method occurs twice, its labels name the settings that differ."""
    all_series = []
    for results in group:
        label = title_of(results["method"])
        variants = [_method_settings(other) for other in group if title_of(other["method"]) == label]
        for key, value in _method_settings(results).items():
            if any(variant.get(key) != value for variant in variants):
                label += f" {key}={as_text(value)}"
        all_series += series_of(results, label)
    return all_series
