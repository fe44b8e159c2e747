"""Trials: training one candidate on one seed, showing its progress, and choosing among a sweep's candidates.

Each job runs the plain loop in a thread, which waits whenever it needs a chunk of steps. Only one thread runs at a
time, and always in the same order, so several hosts reach their collectives in the same order too.
"""

import dataclasses
import logging
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from cl_jax.config.parsing import typed
from cl_jax.config.schema import Config
from cl_jax.config.setting import Settings
from cl_jax.errors import InputError, RunError
from cl_jax.experiment import compiled
from cl_jax.experiment.batches import Chunk
from cl_jax.experiment.compiled import FitFunction
from cl_jax.experiment.job import Job
from cl_jax.experiment.prepare import Experiment
from cl_jax.experiment.sequence import Diverged, Listener, SequenceLoop
from cl_jax.experiment.streams import StreamLoop
from cl_jax.ops.trees import tree_row
from cl_jax.runtime.hosts import is_leader
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import Content
from cl_jax.training.device_data import Pool
from cl_jax.training.loop import Saver
from cl_jax.training.planning import TaskStage
from cl_jax.training.state import TrainerState
from cl_jax.training.trainer import Trainer

MAX_LANES = 16

log = logging.getLogger("cl_jax")


class TrialId(NamedTuple):
    """The name of a trial within its experiment, which another process understands too."""

    method: str
    candidate: int
    seed: int


@dataclasses.dataclass
class Trial:
    """One candidate on one seed.

    Attributes:
        swept: the candidate's values of the settings that are swept.
        place: where its checkpoints lie, within the method's folder.
        record: what training has measured.
        failure: why training ended early, if it did.
        has_trained: whether this command found any of its tasks unfinished.
    """

    id: TrialId
    label: str
    job: Job
    swept: Settings
    place: Path
    record: Content = dataclasses.field(default_factory=dict)
    failure: RunError | None = None
    has_trained: bool = False

    def failure_message(self) -> str:
        """Say where training diverged, and which settings are the likely cause."""
        suspects = [
            f"{key} ({typed(value)})"
            for key, value in self.job.config.flat().items()
            if key.endswith(("learning_rate", "strength")) and value
        ]
        if self.job.trainer.optimizer.custom:
            suspects[0] = "the optimiser's learning rate"
        advice = f"Lower {' or '.join(suspects)}, in another --out"
        return f"{self.label}: {self.failure}. {advice}. Saved checkpoints are kept"


def trial_ids(experiment: Experiment, method: str) -> list[TrialId]:
    numbers = range(len(experiment.candidates[method]))
    return [TrialId(method, number, seed) for number in numbers for seed in experiment.config.seeds]


def make_trials(experiment: Experiment, ids: Sequence[TrialId]) -> list[Trial]:
    swept_keys = {method: _differing_keys(configs) for method, configs in experiment.candidates.items()}
    trials = []
    for trial_id in ids:
        method, number, seed = trial_id
        config = experiment.candidates[method][number]
        settings = config.flat()
        swept = {key: settings[key] for key in swept_keys[method]}
        assignments = [f"{key}={typed(value)}" for key, value in swept.items()]
        label = " ".join([full_name(experiment, method), *assignments, f"seed {seed}"])
        place = Path("checkpoints", experiment.places[method][number], f"seed-{seed}")
        trials.append(Trial(trial_id, label, experiment.job(config, seed), swept, place))
    return trials


def full_name(experiment: Experiment, method: str) -> str:
    """Return the method's name together with those of the user's own strategies."""
    names = [strategy.name for strategy in experiment.user_code.strategies]
    if method != "sgd" or not names:
        names.insert(0, method)
    return "+".join(names)


def stacked_groups(experiment: Experiment, trials: list[Trial]) -> list[list[Trial]]:
    """Group the trials that can share one program, where an accelerator would otherwise idle."""
    vectorize = experiment.request.launch.vectorize
    is_small = trials[0].job.config.model.kind == "mlp" and not experiment.user_code.model
    stacks = vectorize == "on" or (vectorize == "auto" and is_small and jax.default_backend() != "cpu")
    # The lanes share their data, so it must be on the device.
    num_lanes = MAX_LANES if stacks and experiment.feed.resident is not None else 1

    by_program: dict[Any, list[Trial]] = {}
    for trial in trials:
        by_program.setdefault(jax.tree.structure(trial.job.trainer), []).append(trial)
    groups = []
    for alike in by_program.values():
        groups += [alike[start : start + num_lanes] for start in range(0, len(alike), num_lanes)]
    return groups


def train_together(
    experiment: Experiment,
    trials: list[Trial],
    stop: StopRequest,
    display: Display,
    on_opened: Callable[[], None] = lambda: None,
) -> None:
    """Train what is left of these trials in one program, and fill in their records and failures.

    `on_opened` is called whenever a trial's checkpoints have proved fit to go on from.
    """
    run_stacked([partial(_train, experiment, trial, stop, display, on_opened) for trial in trials])


def validation_accuracy(trials: list[Trial]) -> float | None:
    """Return the mean over one candidate's seeds, or None if one of them diverged."""
    if any(trial.failure for trial in trials):
        return None
    return float(np.mean([trial.record["validation_accuracy"] or 0 for trial in trials]))


def best_candidate(sweep: list[list[Trial]]) -> list[Trial]:
    """Return the trials of the first candidate with the highest validation accuracy."""
    finished = [trials for trials in sweep if validation_accuracy(trials) is not None]
    if not finished:
        failed = next(trial for trial in sweep[0] if trial.failure)
        raise RunError(f"every candidate failed; {failed.failure_message()}")
    return max(finished, key=lambda trials: validation_accuracy(trials) or 0)


def _differing_keys(configs: list[Config]) -> list[str]:
    first, *others = (config.flat() for config in configs)
    return [key for key, value in first.items() if any(other[key] != value for other in others)]


def _train(
    experiment: Experiment,
    trial: Trial,
    stop: StopRequest,
    display: Display,
    on_opened: Callable[[], None],
    fit: FitFunction,
) -> None:
    launch = experiment.request.launch
    folder = experiment.method_folder(trial.id.method)
    logs = folder / "tensorboard" / trial.place.relative_to("checkpoints") if launch.tensorboard else None
    listener = _TrialProgress(display, trial, logs) if is_leader() else Listener()
    with closing(listener):
        saver = Saver(Checkpoints(folder / trial.place), launch.checkpoint_every, stop)
        loop_type = StreamLoop if trial.job.config.is_stream else SequenceLoop
        loop = loop_type(trial.job, saver, listener, fit)
        cursor = loop.cursor
        remaining = trial.job.tasks[cursor.task :]
        if gone := [task.name for task in remaining if not task.has_training_data]:
            raise InputError(f"{gone[0]} is gone, but {trial.label} has not finished learning it")
        trial.has_trained = bool(remaining)
        if remaining and is_leader():
            if loop.record:
                log.info(f"{trial.label} resumes at task {cursor.task}, epoch {cursor.epoch + 1}")
            display.show(trial.label)
        on_opened()
        try:
            loop.learn()
        except Diverged as failure:
            trial.failure = failure
    trial.record = loop.record


class _TrialProgress(Listener):
    """Report a trial's way through its tasks to the display, and to TensorBoard if it has a folder."""

    def __init__(self, display: Display, trial: Trial, tensorboard: Path | None) -> None:
        self._display = display
        self._trial = trial
        self._tensorboard = tensorboard
        self._writer: Any = None
        self._share_of_task = 1.0

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        self._share_of_task = share_of_task
        self._display.advance(self._trial.id, task + min(share_of_task / self._display.usual_share, 1))
        self._display.show(f"{self._task_label(task)}, epoch {epoch + 1}")

    def epoch_ended(self, entry: dict[str, Any], epochs_so_far: int) -> None:
        if self._tensorboard is None:
            return
        if self._writer is None:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(str(self._tensorboard), purge_step=epochs_so_far)
        for key, value in entry.items():
            if isinstance(value, list):
                for site, item in enumerate(value):
                    self._writer.add_scalar(f"{key}/{site}", item, epochs_so_far)
            elif key != "stage":
                self._writer.add_scalar(key, value, epochs_so_far)

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        counts = [len(learned.test.rows) for learned in self._trial.job.tasks[: task + 1]]
        line = f"{self._task_label(task)} done: accuracy {accuracies[-1]:.3f} on {counts[-1]:,} examples"
        if None not in accuracies:
            line += f", {np.average(accuracies, weights=counts):.3f} on all {sum(counts):,} so far"
        self._display.write_line(line)
        self._display.usual_share = self._share_of_task or 1.0
        self._display.advance(self._trial.id, task + 1)
        self._display.show(self._task_label(task))

    def close(self) -> None:
        self._display.finish(self._trial.id)
        if self._writer is not None:
            self._writer.close()

    def _task_label(self, task: int) -> str:
        return f"{self._trial.label}: task {task} ({task + 1}/{len(self._trial.job.tasks)})"


Work = Callable[[compiled.FitFunction], None]  # It trains one job, and takes its steps through the given function.


def run_stacked(works: Sequence[Work]) -> None:
    """Run all jobs to their end, and then raise the first error. Each keeps its own schedule, stages and checkpoints.

    A job always takes the same lane of the same width, even when others idle, so resuming changes no bit.
    """
    if len(works) == 1:
        works[0](compiled.fit)
        return
    lanes = [_Lane(work) for work in works]
    while calls := [lane.call for lane in lanes if lane.call]:
        _answer_all_like(calls[0], lanes)
    for lane in lanes:
        if lane.error:
            raise lane.error


class _Call(NamedTuple):
    """The arguments of `compiled.fit`."""

    trainer: Trainer
    state: TrainerState
    stage: TaskStage
    chunk: Chunk
    rate: Any


class _Lane:
    """One job's thread. `call` is the chunk of steps that it waits for, or None once it has ended."""

    def __init__(self, work: Work) -> None:
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._results: SimpleQueue[Any] = SimpleQueue()
        self.error: BaseException | None = None
        threading.Thread(target=self._run, args=[work], daemon=True).start()
        self.call = self._calls.get()

    def resume(self, result: Any) -> None:
        """Let the job go on until its next call, or its end. If `result` is an error, the job gets it raised."""
        self._results.put(result)
        self.call = self._calls.get()

    def _fit(self, *arguments: Any) -> Any:
        self._calls.put(_Call(*arguments))
        result = self._results.get()
        if isinstance(result, BaseException):
            raise result
        return result

    def _run(self, work: Work) -> None:
        try:
            work(self._fit)
        except BaseException as error:
            self.error = error
        self._calls.put(None)


def _answer_all_like(leader: _Call, lanes: list[_Lane]) -> None:
    """Take the steps of every lane that waits for the same compiled program as the leader, in one dispatch."""
    program: Any = jax.tree.structure(leader)
    ready = []
    calls = []
    for number, lane in enumerate(lanes):
        if lane.call and program == jax.tree.structure(lane.call):
            ready.append(number)
            calls.append(lane.call)
        else:
            # A state can be donated only once, so an idle lane runs on a copy.
            calls.append(leader._replace(state=compiled.copy(leader.state)))

    # The states go apart because they are donated, and the pool because all lanes share it.
    states = [call.state for call in calls]
    remainders = [_with(call, state=None, pool=None) for call in calls]
    try:
        results = _fit_lanes(leader.chunk.pool, states, remainders)
    except Exception as error:
        results = [error] * len(lanes)
    for number in ready:
        lanes[number].resume(results[number])


@partial(jax.jit, donate_argnums=1)
def _fit_lanes(pool: Pool, states: list[TrainerState], calls: list[_Call]) -> list[Any]:
    def fit(state: TrainerState, call: _Call) -> Any:
        return compiled.fit(*_with(call, state, pool))

    results = jax.vmap(fit)(_stacked(states), _stacked(calls))
    devices = calls[0].chunk.data.devices
    return devices.replicate([tree_row(results, lane) for lane in range(len(calls))])


def _with(call: _Call, state: Any, pool: Pool | None) -> _Call:
    return call._replace(state=state, chunk=call.chunk._replace(pool=pool))


def _stacked(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *trees)
