"""Running a closed-form head of the main command as a classifier.

On the user's own data, with no task label, a head always runs as a classifier. Neither the seeds nor the other methods
of the command take part in that decision, so they cannot change its figures.
"""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cl_jax.classifier.config import SETTINGS
from cl_jax.classifier.trial import TrialFigures, learn_and_test
from cl_jax.config.parsing import first_values
from cl_jax.config.schema import GENERAL, LAUNCH, settings_that
from cl_jax.config.setting import Settings
from cl_jax.config.settings_file import SETTINGS_FILE, write_flat
from cl_jax.errors import InputError, RunError
from cl_jax.experiment.backbone import with_default_head
from cl_jax.experiment.defaults import method_choices, shared_config
from cl_jax.experiment.folder import RunFolder, default_path
from cl_jax.experiment.prepare import Experiment
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import previous_results, publish, seed_results
from cl_jax.experiment.running import run_experiment
from cl_jax.experiment.user_code import UserCode
from cl_jax.heads import HEADS
from cl_jax.methods.names import METHOD_SETTINGS, method_settings
from cl_jax.runtime.versions import versions
from cl_jax.storage.files import Content, is_present, sealed
from cl_jax.storage.folder import open_folder

log = logging.getLogger("cl_jax")


def classifier_folder(request: Request, user_code: UserCode) -> Path | None:
    """Return the folder if the request makes or continues one classifier, and None if it is an experiment."""
    is_classifier = (
        len(request.methods) == 1 and user_code == UserCode() and _is_classifier(request, request.methods[0])
    )
    out = Path(request.launch.out).expanduser() if request.launch.out else None
    if out and open_folder(out).product == "classifier":
        if not is_classifier:
            raise InputError(f"{out} holds a classifier, and this is another experiment: give another --out")
        return out
    if not is_classifier:
        return None

    path = out or default_path(with_default_head(request), shared_config(request))
    if open_folder(path).product == "classifier":
        return path
    if RunFolder(path, request).manifest:
        return None
    if out or _named_head(request, request.methods[0]):
        return path
    return path.with_name(f"classifier-{path.name.partition('-')[2]}")  # The data will choose the head.


def run_classifier(folder: Path, request: Request, origins: Sequence[Any] | None = None) -> Content:
    """Run the request's one head, and return its results, or nothing after a dry run.

    `origins` stand in for the names in the `data` setting, where a Python caller brings arrays.
    """
    method = request.methods[0]
    figures = _learn_and_test(folder, request, method, origins)
    if request.launch.dry_run:
        return {}
    results = _results(figures, request, method) if figures else None
    return _publish(folder, results, first_values(request.choices(method)))


def run_methods(experiment: Experiment, tune_process: Callable[[], None]) -> list[Content]:
    """Run the command's methods, and return their results. A head may be a classifier in its own folder."""
    heads = [method for method in experiment.candidates if _runs_apart(experiment, method)]
    others = [method for method in experiment.candidates if method not in heads]
    if heads and others and experiment.config.scenario != "class" and experiment.config.tasks > 1:
        log.warning(
            f"{' and '.join(heads)} will be tested without the task, as when alone, but {others[0]} with it. "
            "Give --scenario class or --scenario task to test them alike"
        )
    results = dict(zip(others, run_experiment(experiment, tune_process, skipped=heads), strict=True))
    for method in heads:
        results[method] = _run_in_comparison(experiment, method)
    return [results[method] for method in experiment.candidates]


def _is_classifier(request: Request, method: str) -> bool:
    """Return whether the method is a head on the user's data, with no task label, sweep or setting of a protocol."""
    config = request.config
    if method not in HEADS or not config.data.sources or config.objective != "classification" or config.is_stream:
        return False
    choices = request.choices(method)
    is_swept = any(len(choices.get(key, [])) > 1 for key in method_settings(method))
    has_task_label = choices.get("scenario", ["class"]) != ["class"]
    given = first_values(request.common)
    needs_experiment = any(given.get(key) for key in settings_that("needs_experiment").keys() - {"jobs", "slurm"})
    return not (is_swept or has_task_label or needs_experiment)


def _runs_apart(experiment: Experiment, method: str) -> bool:
    """Return whether a method of a comparison is a classifier. One that began as an experiment goes on as one."""
    if len(experiment.candidates) == 1 or not _is_classifier(experiment.request, method):
        return False
    if not experiment.config.data.test_share:  # Only an experiment can test on its validation examples.
        return False
    if method == experiment.folder.first_method:
        return False
    return not is_present(experiment.method_folder(method) / "checkpoints")


def _run_in_comparison(experiment: Experiment, method: str) -> Content:
    """Run a head beside other methods. Its results name their data and settings, so that a report compares them."""
    request = experiment.request
    folder = experiment.method_folder(method)
    figures = _learn_and_test(folder, request, method, origins=None)
    results = _results(figures, request, method) if figures else None
    if figures and results and len(figures.corpus.sources) == len(experiment.corpus.sources):
        results["config"] = experiment.candidates[method][0].flat() | {"scenario": "class"}
        results["sources"] = experiment.corpus.fingerprints
    return _publish(folder, results, given=None)


def _named_head(request: Request, method: str) -> str | None:
    """Return the method, unless it is only a backbone's default, which stands for the classifier's own default."""
    return method if request.common.keys() & {"method", *METHOD_SETTINGS} else None


def _learn_and_test(folder: Path, request: Request, method: str, origins: Sequence[Any] | None) -> TrialFigures | None:
    given = first_values(request.choices(method))
    of_other_methods = METHOD_SETTINGS.keys() - method_settings(method).keys()
    settings = {key: value for key, value in given.items() if key in SETTINGS and key not in of_other_methods}
    flags = {"backbone": given.get("backbone"), "text": given.get("text"), "head": _named_head(request, method)}
    settings |= {key: value for key, value in flags.items() if value}

    protocol = shared_config(request).changed({"scenario": "class", "data.valid_share": 0.0})
    launch = request.launch
    return learn_and_test(folder, settings, protocol, origins or protocol.data.sources, launch.data_dir, launch.dry_run)


def _results(figures: TrialFigures, request: Request, method: str) -> Content:
    """Return the content of `results.json`. A closed-form head is its own joint model."""
    protocol = figures.protocol
    runs = []
    for seed, tasks, record, _ in figures.seeds:
        joint = [None] * len(tasks) if protocol.reference == "none" else record["accuracy"]
        runs.append(seed_results(seed, tasks, record, joint, protocol))

    unswept = Request({key: [value] for key, value in first_values(request.choices(method)).items()}, {})
    settings = first_values(method_choices(unswept, method, protocol, ()))
    config = {key: value for key, value in settings.items() if key in GENERAL or key.startswith(f"{figures.head}.")}
    config["method"] = figures.head
    config["data"] = [Path(source.name).name for source in figures.corpus.sources]
    return {
        "method": figures.head,
        "config": config,
        "versions": versions(),
        "sources": figures.corpus.fingerprints,
        "runs": runs,
        "cost": [of_seed.cost for of_seed in figures.seeds],
        "sweep": [],
        "charts": [],
        "mistakes": [],
        "custom": {},
    }


def _publish(folder: Path, results: Content | None, given: Settings | None) -> Content:
    """Write the results, or keep the earlier ones if nothing was tested, and any `given` settings for `--config`."""
    try:
        if given:
            _write_settings(folder, given)
        previous = previous_results(folder)
        latest = sealed(results) if results else previous
        if not latest:
            raise InputError(f"every source is gone, and {folder} has no results: use `evaluate`")
        return publish(latest, previous, folder)
    except OSError as error:
        raise RunError(f"cannot write to {folder}: {error.strerror}. Fix that, and run the same command") from error


def _write_settings(folder: Path, given: Settings) -> None:
    """Write what `--config` needs to repeat the command. The paths are relative, so they give no user's name away."""
    settings = {key: value for key, value in given.items() if key == "method" or key not in LAUNCH}
    settings["data"] = tuple(os.path.relpath(name) if Path(name).is_absolute() else name for name in given["data"])
    write_flat(folder / SETTINGS_FILE, settings)
