"""Running a prepared experiment: its folder is locked and recorded, its trials train, and its results are written."""

import logging
import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack, closing
from functools import partial

import jax

from cl_jax.core.extensions import Reporter
from cl_jax.data.previews import preview
from cl_jax.errors import RunError
from cl_jax.experiment.backbone import keep_filters
from cl_jax.experiment.kept import keep_sources
from cl_jax.experiment.prepare import Experiment, prepare
from cl_jax.experiment.references import JOINT, References, spare_cores, training_in_background, training_settings
from cl_jax.experiment.request import Request
from cl_jax.experiment.results import has_settings, previous_results, publish, seed_results
from cl_jax.experiment.trials import (
    Trial,
    TrialId,
    best_candidate,
    full_name,
    make_trials,
    stacked_groups,
    train_together,
    trial_ids,
    validation_accuracy,
)
from cl_jax.experiment.user_code import UserCode
from cl_jax.heads import HEADS
from cl_jax.report.sweeps import swept_choices
from cl_jax.runtime.hosts import is_leader, together
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import StopRequest, deferring_signals
from cl_jax.runtime.versions import versions
from cl_jax.runtime.workers import run_in_workers
from cl_jax.storage.files import Content, sealed

log = logging.getLogger("cl_jax")


def run_experiment(
    experiment: Experiment, tune_process: Callable[[], None] | None = None, skipped: Collection[str] = ()
) -> list[Content]:
    """Train what is left of each method, and return their results, which are also written to their folders.

    Args:
        experiment: what `prepare` returned.
        tune_process: what each worker of `--jobs` or `--slurm` calls first.
        skipped: methods that the folder records, but that are neither trained nor returned.
    """
    launch = experiment.request.launch
    methods = [method for method in experiment.candidates if method not in skipped]
    try:
        with ExitStack() as held, deferring_signals() as stop, closing(Display()) as display:
            with together():
                previous = {method: previous_results(experiment.results_folder(method)) for method in methods}
                unfinished = [method for method in methods if not _is_finished(previous[method], experiment, method)]
            with together():
                if is_leader():
                    held.enter_context(experiment.folder.folder.changing())
                    if unfinished:
                        _announce(experiment)
                    _record(experiment)

            ids = [trial_id for method in unfinished for trial_id in trial_ids(experiment, method)]
            if ids and (launch.jobs or launch.slurm):
                _spread(experiment, ids, tune_process, stop)
            for trial_id in ids:
                display.expect(trial_id, experiment.config.tasks)
            return [_run_method(experiment, method, previous[method], stop, display) for method in methods]
    except OSError as error:
        cause = error.strerror or error
        advice = "Fix that, and the same command resumes"
        raise RunError(f"cannot write to {experiment.folder.path}: {cause}. {advice}") from error


def _is_finished(results: Content | None, experiment: Experiment, method: str) -> bool:
    """Return whether the results cover all tasks, seeds and candidates. None of those can ever be taken away."""
    return (
        results is not None
        and results["config"]["tasks"] == experiment.config.tasks
        and len(results["runs"]) == len(experiment.config.seeds)
        and max(len(results["sweep"]), 1) == len(experiment.candidates[method])
    )


def _announce(experiment: Experiment) -> None:
    """Say what will be learned. What was decided about a user's own data may be wrong, so they see all of it."""
    config = experiment.config
    if config.data.sources:
        description = experiment.describe()
    else:
        tasks = experiment.curricula[config.seeds[0]].tasks
        num_train = sum(len(task.train.rows) for task in tasks)
        num_test = sum(len(task.test.rows) for task in tasks)
        description = (
            f"{config.benchmark}: {len(tasks)} task(s) in the {config.scenario} scenario, "
            f"with {num_train:,} training and {num_test:,} test examples in all"
        )
    print(description, file=sys.stderr, flush=True)

    uses_bfloat16 = any(candidate.model.precision == "bfloat16" for candidate in experiment.all_candidates)
    if uses_bfloat16 and jax.default_backend() == "cpu":
        log.warning("model.precision=bfloat16 is for GPUs and TPUs: on a CPU it is usually slower than float32")


def _record(experiment: Experiment) -> None:
    """Store all that a later command needs to go on."""
    folder = experiment.folder
    keep_filters(folder.path, experiment.config, experiment.backbone)
    folder.record(experiment.manifest)
    if folder.first_method and len(experiment.candidates) > 1:
        folder.move_first_method(experiment.method_folder(folder.first_method))
    if experiment.config.data.sources:
        keep_sources(folder.path, experiment.corpus, experiment.config)


def _run_method(
    experiment: Experiment, method: str, previous: Content | None, stop: StopRequest, display: Display
) -> Content:
    """Train a method's trials, with the joint references beside them, and write and return its results."""
    seeds = experiment.config.seeds
    trials = make_trials(experiment, trial_ids(experiment, method))
    sweep = [trials[start : start + len(seeds)] for start in range(0, len(trials), len(seeds))]
    first = trials[0]

    for trial in trials:
        if previous and _has_diverged(trial, previous):
            trial.failure = RunError("training diverged")

    # A head that ran alone was its own joint model, which no longer holds beside a trained network.
    reported = None if method in HEADS and _needs_references(experiment) else previous
    references = [References(experiment, first.job.config, seed, reported, display) for seed in seeds]
    missing = []
    if first.job.method != JOINT and _needs_references(experiment):
        missing = [(of_seed, last) for of_seed in references for last in of_seed.missing()]
    for of_seed, last in missing:
        of_seed.expect(last)

    num_threads = 0 if _sweeps_joint_training(first) else spare_cores(first.job)
    with training_in_background(missing, num_threads, stop) as start_threads:
        for group in stacked_groups(experiment, [trial for trial in trials if not trial.failure]):
            train_together(experiment, group, stop, display, start_threads)
            # A sweep goes on without a candidate that has diverged.
            if failed := [trial for trial in group if trial.failure and not trial.swept]:
                raise RunError(failed[0].failure_message())
        best = best_candidate(sweep)
        if _sweeps_joint_training(first):
            references = [References(experiment, trial.job.config, trial.id.seed, reported, display) for trial in best]
        runs = []
        for trial, of_seed in zip(best, references, strict=True):
            joint = _joint_accuracy(experiment, trial, of_seed, stop)
            runs.append(seed_results(trial.id.seed, trial.job.tasks, trial.record, joint, trial.job.config))
    results = sealed(_method_results(experiment, sweep, best, runs))

    if is_leader():
        if _is_finished(previous, experiment, method) and not any(trial.has_trained for trial in trials):
            log.info(f"{results['method']} had finished, so this command trained nothing for it")
        for choice in swept_choices(results):
            if choice.edge:
                log.warning(f"{results['method']}: {choice.advice()}")
    return publish(results, previous, experiment.method_folder(method))


def _has_diverged(trial: Trial, previous: Content) -> bool:
    """Return whether the trial's candidate diverged in an earlier command, as it then would again."""
    diverged = [candidate["settings"] for candidate in previous["sweep"] if candidate["diverged"]]
    return any(has_settings({"config": previous["config"] | settings}, trial.swept) for settings in diverged)


def _needs_references(experiment: Experiment) -> bool:
    """Return whether joint models are trained. A closed-form head on frozen features is its own joint model."""
    return bool(experiment.user_code.model) or any(method not in HEADS for method in experiment.candidates)


def _sweeps_joint_training(trial: Trial) -> bool:
    """Return whether the sweep also changes joint training, so that the references must wait for its choice."""
    return any(key in trial.swept for key in training_settings(trial.job.config))


def _joint_accuracy(
    experiment: Experiment, trial: Trial, references: References, stop: StopRequest
) -> list[list[float] | None]:
    accuracy = trial.record["accuracy"]
    if trial.job.method == JOINT and not trial.job.config.train.keep_optimizer:
        for last, row in enumerate(accuracy):
            references.store(last, row)
    return references.rows(stop, known=None if _needs_references(experiment) else accuracy)


def _method_results(
    experiment: Experiment, sweep: list[list[Trial]], best: list[Trial], runs: list[Content]
) -> Content:
    """Return the content of `results.json`."""
    first = best[0]
    candidates = []
    if first.swept:
        for trials in sweep:
            accuracy = validation_accuracy(trials)
            outcome = {"validation_accuracy": accuracy, "diverged": accuracy is None, "chosen": trials is best}
            candidates.append({"settings": trials[0].swept} | outcome)
    return {
        "method": full_name(experiment, first.id.method),
        "config": first.job.config.flat(),
        "versions": versions(),
        "runs": runs,
        "sweep": candidates,
        "charts": [chart._asdict() for part in first.job.method.of_kind(Reporter) for chart in part.charts],
        "mistakes": _shown_mistakes(experiment, first),
        "custom": experiment.user_code.describe(),
        "preprocessing": experiment.corpus.spec.to_stored(),
        "sources": experiment.corpus.fingerprints,
        "checkpoints": [trial.place.as_posix() for trial in best],
        "cost": [trial.record["cost"] for trial in best],
    }


def _shown_mistakes(experiment: Experiment, trial: Trial) -> list[Content]:
    """Return the worst mistakes, each as a person would look at it. The user's own appear only if they ask for that."""
    corpus = experiment.corpus
    is_shown = not experiment.config.data.sources or experiment.config.data.show_examples
    mistakes = []
    for mistake in trial.record.get("classes", {}).get("mistakes", []):
        task = trial.job.tasks[mistake["task"]]
        first_test_row = corpus.starts[task.source][1]
        row = task.test.rows[mistake["example"]] - first_test_row
        if row < 0:
            mistakes.append(mistake | {"text": "a validation example"})
        else:
            mistakes.append(mistake | preview(corpus.sources[task.source], row, corpus.spec, is_shown))
    return mistakes


def _spread(
    experiment: Experiment, ids: list[TrialId], tune_process: Callable[[], None] | None, stop: StopRequest
) -> None:
    """Train the trials in other processes, which leave their checkpoints where this one will find them finished."""
    launch = experiment.request.launch
    num_workers = min(launch.jobs or len(ids), len(ids))
    shares = [ids[worker::num_workers] for worker in range(num_workers)]
    calls = [partial(_work, experiment.request, share, tune_process) for share in shares]
    logs = experiment.folder.path / "jobs"
    log.info(f"{len(ids)} trials run in {num_workers} jobs, whose logs are in {logs}")
    run_in_workers(calls, launch.slurm, logs, stop)


def _work(request: Request, ids: list[TrialId], tune_process: Callable[[], None] | None) -> None:
    """Train one worker's trials. The process that started it holds the folder's lock, and reports divergence."""
    if tune_process:
        tune_process()
    experiment = prepare(request, UserCode())
    first_method = next(iter(experiment.candidates))
    with deferring_signals() as stop, closing(Display()) as display:
        for trial_id in ids:
            display.expect(trial_id, experiment.config.tasks)
        for trial in make_trials(experiment, ids):
            train_together(experiment, [trial], stop, display)
            # The first candidate's trials also train the references, if they can.
            is_first = trial.id.method == first_method and trial.id.candidate == 0
            if is_first and not trial.failure and not _sweeps_joint_training(trial):
                references = References(experiment, trial.job.config, trial.id.seed, None, display)
                _joint_accuracy(experiment, trial, references, stop)
