"""The main command, which trains and then prints the results."""

import argparse
from pathlib import Path

import numpy as np

from cl_jax.api import ForClassifier, ForExperiment, ForLanguage, choose_product
from cl_jax.cli import language
from cl_jax.cli.arguments import with_settings
from cl_jax.config.schema import FLAGS, settings_that
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.experiment.conflicts import check_flags_matter
from cl_jax.experiment.prepare import Experiment, prepare
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import FIGURE, RESULTS
from cl_jax.experiment.running import run_experiment
from cl_jax.experiment.user_code import UserCode
from cl_jax.head_runs import run_classifier, run_methods
from cl_jax.report.series import Series, as_text, series_of
from cl_jax.report.tables import summary_table
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.runtime.process import join_hosts, share_gpu_memory, tune_process
from cl_jax.runtime.terminal import aligned
from cl_jax.storage.files import Content

MATRIX_SIDE = 12
MEANS = """\
average: the mean over tasks, at the end. pooled: the share of all test examples, at the end.
average incremental: the mean of the pooled accuracies after each task."""
ANYTIME = " anytime: the mean at fixed intervals."


def train(options: argparse.Namespace) -> None:
    """Train whichever product the command asks for."""
    flags = {key: getattr(options, key) for key in FLAGS if getattr(options, key) is not None}
    given = with_settings(options, flags)
    match choose_product(given, UserCode(), options.config, is_distributed=options.distributed is not None):
        case ForLanguage(settings):
            language.train(settings, options.distributed)
        case ForClassifier(request, folder):
            _train_classifier(request, folder, given)
        case ForExperiment(request):
            _train_experiment(request, options.distributed, given)


def _train_classifier(request: Request, folder: Path, given: Settings) -> None:
    if unused := given.keys() & settings_that("only_experiment").keys():
        raise InputError(f"{min(unused)} has no effect on a classifier, which this command makes: leave it out")
    if not request.launch.dry_run:
        tune_process()
    if results := run_classifier(folder, request):
        print_summary([results], [folder])


def _train_experiment(request: Request, distributed: list[str] | None, given: Settings) -> None:
    launch = request.launch
    if launch.dry_run:
        print(_prepare(request, given).describe())
        return
    tune_process()
    if launch.jobs and not launch.slurm:
        share_gpu_memory()
    if distributed is not None:
        if launch.jobs or launch.slurm:
            raise InputError("--distributed shares one job between hosts, so it takes no --jobs or --slurm")
        join_hosts(distributed)
    with together():
        experiment = _prepare(request, given)
    # A classifier cannot be shared between hosts, so there the heads learn as methods of the experiment.
    run = run_methods if distributed is None else run_experiment
    all_results = run(experiment, tune_process)
    if is_leader():
        print_summary(all_results, [experiment.method_folder(method) for method in experiment.candidates])


def _prepare(request: Request, given: Settings) -> Experiment:
    experiment = prepare(request, UserCode())
    if not experiment.folder.stored:  # The command that began a run must also continue it.
        check_flags_matter(given, experiment.all_candidates)
    return experiment


def print_summary(all_results: list[Content], folders: list[Path]) -> None:
    """Print each method's accuracies, a table that compares the methods, and where the results lie."""
    all_series = []
    for results in all_results:
        series = series_of(results)
        if results["sweep"]:
            _print_sweep(series[0], results["sweep"])
        _print_tasks(series[0])
        all_series += series

    table = summary_table(all_series)
    print(f"\n{table.text()}\n")
    if "pooled" in table.header:
        explanation = MEANS + ANYTIME if "anytime" in table.header else MEANS
        print(f"{explanation}\n")
    for folder in folders:
        print(f"Results: {folder / RESULTS}\nFigure:  {folder / FIGURE}")


def _print_sweep(series: Series, candidates: list[Content]) -> None:
    print(f"\n{series.label}: validation {series.measure} (%) of each candidate")
    for candidate in candidates:
        values = " ".join(f"{key}={as_text(value)}" for key, value in candidate["settings"].items())
        score = "diverged" if candidate["diverged"] else f"{100 * candidate['validation_accuracy']:.2f}"
        mark = "  <- chosen" if candidate["chosen"] else ""
        print(f"  {score:>8}  {values}{mark}")


def _print_tasks(series: Series) -> None:
    seeds = f"seed {series.seeds[0]}" if len(series.seeds) == 1 else f"mean of {len(series.seeds)} seeds"
    if "error" in series.runs[0]:
        print(f"\n{series.label}: mean squared test error on each task, {seeds}")
        _print_matrix(series.values("error").mean(axis=0), ".4g")
    else:
        print(f"\n{series.label}: test accuracy (%) on each task, {seeds}")
        _print_matrix(100 * series.values("accuracy").mean(axis=0), ".1f")


def _print_matrix(matrix: np.ndarray, digits: str) -> None:
    """Print the figure of each task after each task. Of a long sequence, only evenly spaced tasks are shown."""
    shown = _evenly_spaced(np.arange(len(matrix)))
    tested_after = np.flatnonzero(np.isfinite(matrix[:, 0]))
    rows = [["after task", *map(str, shown), "mean"]]
    for after in _evenly_spaced(tested_after):
        cells = [f"{matrix[after, task]:{digits}}" if task <= after else "" for task in shown]
        mean = matrix[after, : after + 1].mean()
        rows.append([str(after), *cells, f"{mean:{digits}}"])
    print(aligned(rows, right=[True] * len(rows[0]), gap=2))
    if len(shown) < len(matrix):
        print(f"  ({len(shown)} of {len(matrix)} tasks are shown; the means cover all)")


def _evenly_spaced(tasks: np.ndarray) -> np.ndarray:
    places = np.linspace(0, len(tasks) - 1, MATRIX_SIDE).round().astype(int)
    return tasks[np.unique(places)]
