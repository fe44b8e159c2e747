"""The main command, which trains and then prints the results."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.trial import classifier_folder, run_classifier
from cl_jax.cli import language
from cl_jax.cli.arguments import with_settings
from cl_jax.config.schema import FLAGS, settings_that
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.making import make_request
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.study import run_study
from cl_jax.language.config import as_language
from cl_jax.report.protocols import as_text
from cl_jax.report.series import series_of
from cl_jax.report.tables import summary_table
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.runtime.process import join_hosts, share_gpu_memory, tune_process
from cl_jax.runtime.terminal import aligned

MATRIX_SIDE = 12
MEANS = """\
average: the mean over tasks, at the end. pooled: the share of all test examples, at the end.
average incremental: the mean of the pooled accuracies after each task."""
ANYTIME = " anytime: the mean at fixed intervals."


def print_summary(all_results: list[dict[str, Any]], folders: list[Path]) -> None:
    series = [series_of(results) for results in all_results]
    for results, (main, *_) in zip(all_results, series, strict=True):
        if results["sweep"]:
            print(f"\n{main.label}: validation {main.measure} (%) of each candidate")
            for candidate in results["sweep"]:
                values = " ".join(f"{key}={as_text(value)}" for key, value in candidate["settings"].items())
                score = "diverged" if candidate["diverged"] else f"{100 * candidate['validation_accuracy']:.2f}"
                print(f"  {score:>8}  {values}{'  <- chosen' * candidate['chosen']}")
        seeds = f"seed {main.seeds[0]}" if len(main.seeds) == 1 else f"mean of {len(main.seeds)} seeds"
        if "error" in main.runs[0]:
            print(f"\n{main.label}: mean squared test error on each task, {seeds}")
            _print_matrix(main.values("error").mean(axis=0), ".4g")
        else:
            print(f"\n{main.label}: test accuracy (%) on each task, {seeds}")
            _print_matrix(100 * main.values("accuracy").mean(axis=0), ".1f")
    table = summary_table([one for several in series for one in several])
    print(f"\n{table.text()}\n")
    if "pooled" in table.header:
        print(f"{MEANS}{ANYTIME * ('anytime' in table.header)}\n")
    for folder in folders:
        print(f"Results: {folder / 'results.json'}\nFigure:  {folder / 'accuracy.png'}")


def _print_matrix(matrix: np.ndarray, digits: str) -> None:
    """Print the figure of each task after each task. Of a long sequence, only evenly spaced tasks are shown."""
    shown = _spaced(np.arange(len(matrix)))
    rows = [["after task", *map(str, shown), "mean"]]
    for after in _spaced(np.flatnonzero(np.isfinite(matrix[:, 0]))):
        cells = (f"{matrix[after, task]:{digits}}" if task <= after else "" for task in shown)
        rows.append([str(after), *cells, f"{matrix[after, : after + 1].mean():{digits}}"])
    print(aligned(rows, right=[True] * len(rows[0]), gap=2))
    if len(shown) < len(matrix):
        print(f"  ({len(shown)} of {len(matrix)} tasks are shown; the means cover all)")


def _spaced(tasks: np.ndarray) -> np.ndarray:
    return tasks[np.unique(np.linspace(0, len(tasks) - 1, MATRIX_SIDE).round().astype(int))]


def train(options: argparse.Namespace) -> None:
    flags = {key: value for key in FLAGS if (value := getattr(options, key)) is not None}
    given = with_settings(options, flags)
    if (for_language := as_language(given, options.config)) is not None:
        language.train(for_language, options.distributed)
        return
    request = make_request(given, options.config)
    distributed = options.distributed
    if distributed is None and (folder := classifier_folder(request, Custom())):
        _refuse_training_settings(given)
        if not request.launch.dry_run:
            tune_process()
        if tested := run_classifier(folder, request):
            print_summary([tested], [folder])
        return
    if request.launch.dry_run:
        print(prepare(request, Custom()).describe())
        return
    tune_process()
    if request.launch.jobs and not request.launch.slurm:
        share_gpu_memory()
    if distributed is not None:
        if request.launch.jobs or request.launch.slurm:
            raise InputError("--distributed shares one job between hosts, so it takes no --jobs or --slurm")
        join_hosts(distributed)
    with together():
        study = prepare(request, Custom())
    results = run_study(study, tune_process)
    if is_leader():
        print_summary(results, [study.method_folder(method) for method in study.choices])


def _refuse_training_settings(given: Settings) -> None:
    if unused := given.keys() & settings_that("only_experiment").keys():
        raise InputError(f"{min(unused)} has no effect on a classifier, which this command makes: leave it out")
