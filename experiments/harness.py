"""What the experiments share. Each runs from the repository's root as `python -m experiments.NAME`.

An experiment is a set of named cells. A finished cell goes into a small file under `experiments/results/` and is not
run again; an unfinished one resumes from its run under `runs/experiments/`. Delete both to measure afresh.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from matplotlib.figure import Figure

import cl_jax
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.defaults import candidates
from cl_jax.experiment.job import Job
from cl_jax.experiment.making import make_request
from cl_jax.experiment.prepare import prepare
from cl_jax.report.style import styled
from cl_jax.report.tables import Number, number
from cl_jax.runtime.process import tune_process
from cl_jax.storage.files import read_json, write_json

RESULTS = Path(__file__).parent / "results"
FIGURES = Path(__file__).parent.parent / "docs" / "figures"
TUNING_SEED = 100  # no reported figure uses it
FURTHER = 4


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data-dir", default="", help="where the MNIST and CIFAR files are")
    return parser


class Experiment:
    def __init__(self, name: str, data_dir: str = "") -> None:
        tune_process()
        self.path, self.runs, self.data_dir = RESULTS / f"{name}.json", Path("runs/experiments", name), data_dir

    @property
    def cells(self) -> dict[str, Any]:
        return read_json(self.path)["cells"] if self.path.exists() else {}

    def cell(self, name: str, measure: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """`measure(name, ...)`, unless it is stored."""
        if name not in self.cells:
            self._store(name, measure(name, *arguments, **options))
        return self.cells[name]

    def _store(self, name: str, value: Any) -> None:
        write_json(self.path, {"cells": self.cells | {name: value}})
        jax.clear_caches()  # thousands of compiled programs would exhaust the process's memory maps

    def run(self, name: str, method: Any, **options: Any) -> dict[str, Any]:
        return cl_jax.run(method, out=self.runs / name, data_dir=self.data_dir, **{"reference": "none"} | options)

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
            self._store(name, cell)
        return cell["chosen"]


def _beyond(key: str, chosen: float, values: list[float]) -> float | None:
    """A step of the grid's mean ratio past the end that was chosen; for a share, halfway to its limit."""
    low, high = min(values), max(values)
    if low < chosen < high:
        return None
    if key.endswith((".share", ".prune")):
        return round(chosen / 2 if chosen == low else (1 + chosen) / 2, 4)
    ratio = (high / low) ** (1 / (len(values) - 1))
    return float(f"{chosen / ratio if chosen == low else chosen * ratio:.1g}")


def make_job(method: str, settings: dict[str, Any], arrays: dict[str, Any] | None = None) -> Job:
    """Return the job that `cl_jax.run` would train, for experiments that look inside it. Nothing is written."""
    given = settings | {"method": method, "out": "runs/unused"} | ({"data": "arrays"} if arrays else {})
    study = prepare(make_request(given), Custom(), [arrays] if arrays else None)
    (config,) = candidates(method, study.choices[method])
    return study.job(config, config.seeds[0])


def per_seed(results: dict[str, Any], key: str) -> list[Any]:
    return [run[key] for run in results["runs"]]


def percent(values: Any) -> Number:
    """The mean over seeds, with its 95% interval."""
    return number(np.array(values, float))


def save_figure(name: str, draw: Callable[..., Figure], *arguments: Any) -> None:
    with styled():
        draw(*arguments).savefig(FIGURES / f"{name}.png", dpi=100)
