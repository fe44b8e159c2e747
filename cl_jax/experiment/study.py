"""Running a prepared study: locking and recording its folder, and then training its methods, here or elsewhere."""

import logging
import sys
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial

import jax

from cl_jax.errors import RunError
from cl_jax.experiment.backbone import keep_filters
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.kept import keep_sources
from cl_jax.experiment.launcher import spread
from cl_jax.experiment.prepare import Study, prepare
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import previous_results
from cl_jax.experiment.runner import Runner
from cl_jax.experiment.trials import TrialId, trial_ids
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import deferring_signals
from cl_jax.storage.files import Content

log = logging.getLogger("cl_jax")


def run_study(study: Study, tune_process: Callable[[], None] | None = None) -> list[Content]:
    """Return each method's results, which are also written to its folder.

    Any process that the study starts calls `tune_process` first.
    """
    launch, path = study.request.launch, study.folder.path
    try:
        with ExitStack() as held, deferring_signals() as stop, closing(Display()) as display:
            with together():
                previous = {method: previous_results(study.method_folder(method)) for method in study.choices}
                unfinished = [method for method, results in previous.items() if not _is_finished(results, study)]
                if is_leader():
                    held.enter_context(study.folder.folder.changing())
                    _begin(study, describe=bool(unfinished))
            trials = [trial for method in unfinished for trial in trial_ids(study, method)]
            if trials and (launch.jobs or launch.slurm):
                spread(partial(run_trials, tune_process), trials, study.request, path, stop)
            for trial in trials:
                display.expect(trial, study.config.tasks)
            return [Runner(study, stop, display).run_method(method, old) for method, old in previous.items()]
    except OSError as error:
        cause = error.strerror or error
        raise RunError(f"cannot write to {path}: {cause}. Fix that, and the same command resumes") from error


def run_trials(tune_process: Callable[[], None] | None, request: Request, trials: list[TrialId]) -> None:
    """Run one job of `spread`. The process that started it holds the folder's lock, and reports divergence."""
    if tune_process:
        tune_process()
    study = prepare(request, Custom())
    with deferring_signals() as stop, closing(Display()) as display:
        for trial in trials:
            display.expect(trial, study.config.tasks)
        for trial in trials:
            Runner(study, stop, display).run_trial(trial)


def _is_finished(results: Content | None, study: Study) -> bool:
    return bool(results and results["config"]["tasks"] == study.config.tasks)


def _begin(study: Study, describe: bool) -> None:
    folder = study.folder
    if describe:  # What was decided about a user's own data may be wrong, so they see all of it.
        print(study.describe() if study.config.data.sources else _benchmark_line(study), file=sys.stderr, flush=True)
        halved = any("bfloat16" in choices["model.precision"] for choices in study.choices.values())
        if halved and jax.default_backend() == "cpu":
            log.warning("model.precision=bfloat16 is for GPUs and TPUs: on a CPU it is usually slower than float32")
    keep_filters(folder.path, study.config, study.backbone)
    folder.record(study.choices, study.custom.describe(), study.measured, study.code, study.corpus, study.curricula)
    if study.config.data.sources:
        keep_sources(folder.path, study.corpus, study.config)


def _benchmark_line(study: Study) -> str:
    config = study.config
    tasks = study.curricula[config.seeds[0]].tasks
    train, test = sum(len(task.train.rows) for task in tasks), sum(len(task.test.rows) for task in tasks)
    sizes = f"{train:,} training and {test:,} test examples in all"
    return f"{config.benchmark}: {len(tasks)} task(s) in the {config.scenario} scenario, with {sizes}"
