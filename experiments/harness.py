"""What the experiments share. Each runs from the repository's root as `python -m experiments.NAME`.

An experiment is a set of named cells. A finished cell goes into a small file under `experiments/results/`, with the
version and the settings that made it, and is not run again unless `--afresh` is given. An unfinished one resumes from
its run under `runs/experiments/`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import jax
import numpy as np
from matplotlib.figure import Figure

import cl_jax
from cl_jax.experiment.job import Job
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request import make_request
from cl_jax.experiment.user_code import UserCode
from cl_jax.report.figures import styled
from cl_jax.report.tables import Number, number
from cl_jax.runtime.process import tune_process
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import read_json, write_json

RESULTS = Path(__file__).parent / "results"
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
TUNING_SEED = 100  # no reported figure uses it
FURTHER = 4
STARTED = time.strftime("%Y%m%d-%H%M%S")


class Afresh(argparse.Action):
    """Make every experiment of this process measure its cells again."""

    def __call__(self, *arguments: Any) -> None:  # type: ignore[override]
        Experiment.afresh = True


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", default="", help="where the MNIST and CIFAR files are")
    parser.add_argument("--afresh", action=Afresh, nargs=0, help="measure again, in place of printing stored figures")
    return parser


class Experiment:
    afresh = False
    measured: ClassVar[set[tuple[Path, str]]] = set()  # This process has measured these cells of these files.

    def __init__(self, name: str, data_dir: str = "") -> None:
        tune_process()
        self.path = RESULTS / f"{name}.json"
        self.runs = Path("runs/experiments", name)
        if self.afresh:  # A finished run would only be read again.
            self.runs = self.runs / f"afresh-{STARTED}"
        self.data_dir = data_dir
        self._run_settings: dict[str, Any] = {}
        self._noted_versions = {cl_jax.__version__}

    @property
    def cells(self) -> dict[str, Any]:
        return self._stored()["cells"]

    def cell(self, name: str, measure: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Return `measure(name, ...)`, or its stored value."""
        stored = self._stored()
        if name not in stored["cells"] or (self.afresh and (self.path, name) not in self.measured):
            self._run_settings = {}
            value = measure(name, *arguments, **options)
            self._store(name, value, {"arguments": [*filter(_is_setting, arguments), options]})
            return self.cells[name]
        version = stored["origins"][name]["cl_jax"]
        if version not in self._noted_versions:
            self._noted_versions.add(version)
            print(f"note: {self.path.name} has figures of cl_jax {version}; --afresh measures again", file=sys.stderr)
        return stored["cells"][name]

    def _stored(self) -> dict[str, Any]:
        return read_json(self.path) if self.path.exists() else {"cells": {}, "origins": {}}

    def _store(self, name: str, value: Any, given: dict[str, Any]) -> None:
        """Store a cell with its origin: the versions, the commit, the command, and the settings of its runs."""
        command = [Path(sys.argv[0]).stem, *(word for word in sys.argv[1:] if "/" not in word)]
        commit = subprocess.run(["git", "rev-parse", "--short", "HEAD"], cwd=RESULTS, capture_output=True, text=True)
        origin = versions() | {"commit": commit.stdout.strip(), "command": command, "runs": self._run_settings}
        origin |= json.loads(json.dumps(given, default=lambda argument: type(argument).__name__))
        stored = self._stored()
        cells = stored["cells"] | {name: value}
        write_json(self.path, {"cells": cells, "origins": stored["origins"] | {name: origin}})
        self.measured.add((self.path, name))
        jax.clear_caches()  # Thousands of compiled programs would exhaust the process's memory maps.

    def run(self, name: str, method: Any, **options: Any) -> dict[str, Any]:
        results = cl_jax.run(method, out=self.runs / name, data_dir=self.data_dir, **{"reference": "none"} | options)
        self._run_settings[name] = {key: value for key, value in results["config"].items() if key != "data"}
        return results

    def run_language(self, name: str, method: str | None, **options: Any) -> dict[str, Any]:
        results = cl_jax.run(method, objective="language", out=self.runs / name, **options)
        self._run_settings[name] = results["config"]
        return results

    def tune(self, name: str, method: str, key: str, values: list[float], **options: Any) -> dict[str, Any]:
        """Chooses one setting on validation data. No test figure leaves this function."""
        results = self.run(name, method, seeds=[TUNING_SEED], **options | {key: values})
        scores = [candidate["validation_accuracy"] for candidate in results["sweep"]]
        return {"setting": key, "values": values, "validation_accuracy": scores, "chosen": results["config"][key]}

    def tuned(self, name: str, method: str, key: str, values: list[float], **options: Any) -> float:
        """The best of the values, and of up to `FURTHER` beyond the end at which it lies. A tie keeps the earlier."""
        cell = self.cell(name, self.tune, method, key, values, **options)
        while len(cell["values"]) < len(values) + FURTHER and (value := _beyond(key, cell["chosen"], cell["values"])):
            try:
                (run,) = self.run(f"{name}-{value}", method, seeds=[TUNING_SEED], **options | {key: value})["runs"]
                score = run["validation_accuracy"]
            except cl_jax.RunError:  # It diverged.
                score = None
            cell["chosen"] = value if (score or 0) > max(filter(None, cell["validation_accuracy"])) else cell["chosen"]
            cell["values"].append(value)
            cell["validation_accuracy"].append(score)
            self._store(name, cell, {"arguments": [method, key, cell["values"], options]})
        return cell["chosen"]


def _is_setting(argument: Any) -> bool:
    """Return whether an argument belongs in a cell's origin, which objects and the paths of this machine do not."""
    if isinstance(argument, str):
        return not Path(argument).is_absolute()
    return isinstance(argument, int | float | dict | list)


def _beyond(key: str, chosen: float, values: list[float]) -> float | None:
    """A step of the grid's mean ratio past the end that was chosen; for a share, halfway to its limit."""
    low = min(values)
    high = max(values)
    if low < chosen < high:
        return None
    if key.endswith((".share", ".prune")):
        return round(chosen / 2 if chosen == low else (1 + chosen) / 2, 4)
    ratio = (high / low) ** (1 / (len(values) - 1))
    return float(f"{chosen / ratio if chosen == low else chosen * ratio:.1g}")


def make_job(method: str, settings: dict[str, Any], arrays: dict[str, Any] | None = None) -> Job:
    """Return the job that `cl_jax.run` would train, for experiments that look inside it. Nothing is written."""
    given = settings | {"method": method, "out": "runs/unused"} | ({"data": "arrays"} if arrays else {})
    study = prepare(make_request(given), UserCode(), [arrays] if arrays else None)
    (config,) = study.candidates[method]
    return study.job(config, config.seeds[0])


def per_seed(results: dict[str, Any], key: str) -> list[Any]:
    return [run[key] for run in results["runs"]]


def percent(values: Any) -> Number:
    """The mean over seeds, with its 95% interval."""
    return number(np.array(values, float))


def save_figure(name: str, draw: Callable[..., Figure], *arguments: Any) -> None:
    with styled():
        draw(*arguments).savefig(FIGURES / f"{name}.png", dpi=100)
