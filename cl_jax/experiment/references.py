"""The joint models' accuracies that the forgetting ratio needs, trained once and then reused.

A seed has one reference for each number of tasks, which is named here by its `last` task.
"""

import dataclasses
import hashlib
import logging
import os
import shutil
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import jax

from cl_jax.config.code import is_code, model_settings
from cl_jax.config.schema import GENERAL, Config, settings_that
from cl_jax.config.setting import Settings
from cl_jax.core.composition import Combination
from cl_jax.errors import InputError, RunError, Unreadable
from cl_jax.experiment.job import Job
from cl_jax.experiment.prepare import Experiment
from cl_jax.experiment.results import has_settings
from cl_jax.experiment.sequence import Diverged, Listener, SequenceLoop
from cl_jax.methods.baselines.joint import Joint
from cl_jax.models.stack import Stack
from cl_jax.runtime.hosts import highest, is_leader, together
from cl_jax.runtime.progress import Display
from cl_jax.runtime.signals import StopRequest
from cl_jax.runtime.versions import versions
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.files import Content, cache_folder, read_json, write_json
from cl_jax.training.loop import Saver

JOINT = Combination((Joint(),))
MOST_THREADS = 7  # More would only wait for Python's lock.

Row = list[float]  # A reference has one accuracy for each of its tasks.

log = logging.getLogger("cl_jax")


def training_settings(config: Config) -> Settings:
    """Return the settings that can be swept, and that joint training depends on."""
    settings = config.flat()
    return {key: settings[key] for key in settings_that("per_method") | model_settings(config.model.code)}


class References:
    """The references of one seed. The run's folder holds them too, so that it is complete wherever it is moved."""

    def __init__(
        self, experiment: Experiment, config: Config, seed: int, previous: Content | None, display: Display
    ) -> None:
        """Plan the references for a config. Those in the run's `previous` results stand."""
        job = experiment.job(config.changed({"stream": "none"}), seed, JOINT)
        self._job = dataclasses.replace(job, metrics=())
        self._folder = experiment.folder.path / "references"
        self._checkpoint_every = experiment.request.launch.checkpoint_every
        self._display = display
        self._reported = _reported_rows(previous, config, seed)
        self._locks = {last: threading.Lock() for last in self.wanted}
        self._trained: list[int] = []

        # The user's own code has no name that another run could trust.
        user_code = experiment.user_code
        has_objects = user_code.model or user_code.optimizer or user_code.augment
        self._is_shared = not has_objects and not any(map(is_code, config.augment))

    @property
    def wanted(self) -> list[int]:
        """The references that the run asks for. The longest comes first, so that threads end together."""
        longest_first = list(reversed(range(len(self._job.tasks))))
        return {"all": longest_first, "final": longest_first[:1], "none": []}[self._job.config.reference]

    def missing(self) -> list[int]:
        """Return the wanted references that are neither reported nor stored."""
        unreported = [last for last in self.wanted if last not in self._reported]
        return [last for last in unreported if not any(map(_read_row, self._paths(last)))]

    def expect(self, last: int) -> None:
        """Add a reference to the work that the display's bar stands for."""
        self._display.expect((self._job.seed, last), last + 1)

    def rows(self, stop: StopRequest, known: list[Row] | None = None) -> list[Row | None]:
        """Return a row for each task, which is None unless it is wanted, and train those that are missing.

        `known` has the accuracies of a method that is its own joint model.
        """
        seed = self._job.seed
        if self.wanted and is_leader():
            self._display.show(f"joint references seed {seed}")
        rows: list[Row | None] = [None] * len(self._job.tasks)
        if known:
            for last in self.wanted:
                rows[last] = self._reported.get(last) or known[last]
        # The first pass takes what no thread is training, and the second waits for the threads.
        for wait in (False, True):
            for last in self.wanted:
                rows[last] = rows[last] or self._row(last, stop, wait=wait)
        if any(rows[last] is None for last in self.wanted):
            log.warning("joint references need the earlier training files, so some forgetting ratios are left empty")

        for last in self.wanted:
            self._display.finish((seed, last))
        if self._trained and is_leader():
            self._display.write_line(f"joint references seed {seed}: {len(self._trained)} trained")
        return rows

    def train_in_background(self, last: int, stop: StopRequest) -> None:
        if self._row(last, stop, in_background=True):
            self._display.finish((self._job.seed, last))

    def store(self, last: int, row: Row) -> None:
        in_run, *in_cache = self._paths(last)
        if is_leader() and _read_row(in_run) is None:
            write_json(in_run, {"accuracy": row})
            for path in in_cache:
                with suppress(OSError):  # The cache only saves time.
                    write_json(path, {"accuracy": row})

    def _row(self, last: int, stop: StopRequest, wait: bool = False, in_background: bool = False) -> Row | None:
        """Return one reference's accuracies, or None if its data is gone or, without `wait`, another thread has it."""
        lock = self._locks[last]
        if not lock.acquire(wait):
            return None
        try:
            with together():
                row = self._reported.get(last) or self._stored(last)
            (some_host_lacks_it,) = highest(row is None)
            if some_host_lacks_it and all(task.has_training_data for task in self._job.tasks[: last + 1]):
                row = self._train(last, stop, in_background)
            return row
        finally:
            lock.release()

    def _train(self, last: int, stop: StopRequest, in_background: bool) -> Row:
        folder = self._folder / f"training-{self._key(last)}"
        listener = _ReferenceProgress(self._display, self._job.seed, in_background) if is_leader() else Listener()
        loop = SequenceLoop(self._job, Saver(Checkpoints(folder), self._checkpoint_every, stop), listener)
        try:
            row = loop.learn_only(last)
        except Diverged as failure:
            raise RunError(f"{failure} of the joint reference: lower train.learning_rate, in another --out") from None
        self._trained.append(last)
        with together():
            self.store(last, row)
        if is_leader():
            shutil.rmtree(folder, ignore_errors=True)
        return row

    def _stored(self, last: int) -> Row | None:
        for path in self._paths(last):
            row = _read_row(path)
            if row is not None:
                self.store(last, row)
                return row
        return None

    def _paths(self, last: int) -> list[Path]:
        """Return a reference's file in the run's folder, and its file in the cache if other runs may share it."""
        folders = [self._folder]
        if self._is_shared:
            release = "-".join(versions()[name] for name in ("cl_jax", "jax"))
            folders.append(cache_folder() / "references" / release)
        return [folder / f"{self._key(last)}.json" for folder in folders]

    def _key(self, last: int) -> str:
        """Return a digest of all that decides a reference.

        Defaults stay out, so that a setting added by a later release leaves stored references valid.
        """
        job = self._job
        settings = job.config.flat()
        keys = ["scenario", "epochs"]
        for key in sorted(settings_that("per_method")):
            # Joint training anchors nothing, so it keeps no statistics.
            if key not in ("epochs", "train.keep_statistics") and settings[key] != GENERAL[key].default:
                keys.append(key)
        keys += model_settings(job.config.model.code)
        keys += [key for key in ("objective", "augment") if settings[key] != GENERAL[key].default]

        training = [(key, settings[key]) for key in keys]
        data = [task.fingerprint for task in job.tasks[: last + 1]]
        scaling = [job.host_data.mean.tolist(), job.host_data.deviation.tolist(), job.problem.input_shape]
        return hashlib.sha256(repr((job.seed, training, data, scaling)).encode()).hexdigest()[:24]


def spare_cores(job: Job) -> int:
    """Return how many threads may train references beside a job. A small network's step keeps only one core busy."""
    model = job.trainer.model
    is_small = isinstance(model, Stack) and not model.layers[0].kernel and job.feed.resident is not None
    # With several devices, collectives from two threads can hang.
    if not is_small or jax.default_backend() != "cpu" or jax.device_count() > 1:
        return 0
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, MOST_THREADS)


@contextmanager
def training_in_background(
    missing: Sequence[tuple[References, int]], num_threads: int, stop: StopRequest
) -> Iterator[Callable[[], None]]:
    """Yield a function whose first call starts threads on the `missing` references, and stop those on leaving.

    A thread only saves time. If it fails, the foreground trains that reference again and reports the error.
    """
    thread_stop = StopRequest(follows=stop)
    waiting = list(missing) if num_threads else []

    def start() -> None:
        while waiting:
            references, last = waiting.pop(0)
            pool.submit(references.train_in_background, last, thread_stop)

    with ThreadPoolExecutor(max(num_threads, 1)) as pool:
        try:
            yield start
        finally:
            thread_stop.request(signal.SIGTERM)
            pool.shutdown(cancel_futures=True)


def _reported_rows(previous: Content | None, config: Config, seed: int) -> dict[int, Row]:
    """Return the references in earlier results. None of them hold if a sweep has chosen other training settings."""
    if not previous or not has_settings(previous, training_settings(config)):
        return {}
    matrices = {run["seed"]: run["joint_accuracy"] for run in previous["runs"]}
    return {last: row[: last + 1] for last, row in enumerate(matrices.get(seed, [])) if row[0] is not None}


def _read_row(path: Path) -> Row | None:
    """Return a stored reference's accuracies, or None if it must be trained."""
    try:
        return read_json(path)["accuracy"]
    except (InputError, KeyError):
        return None
    except Unreadable:
        if path.is_relative_to(cache_folder() / "references"):  # The cache only saves time.
            return None
        raise


class _ReferenceProgress(Listener):
    """Report the training of one reference to the display. In the background it only moves the bar."""

    def __init__(self, display: Display, seed: int, in_background: bool) -> None:
        self._display = display
        self._seed = seed
        self._in_background = in_background

    def advanced(self, task: int, epoch: int, share_of_task: float) -> None:
        self._display.advance((self._seed, task), (task + 1) * min(share_of_task / self._display.usual_share, 1))
        if not self._in_background:
            self._display.show(f"joint references seed {self._seed}: {task + 1} task(s), epoch {epoch + 1}")

    def task_ended(self, task: int, accuracies: list[float]) -> None:
        self._display.advance((self._seed, task), task + 1)
