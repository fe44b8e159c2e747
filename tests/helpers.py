"""Small runs on the bundled digits.

Most tests need only `small_run`. `make_job` and `Trained` look inside the loop, for the tests of single algorithms.
"""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from sklearn.datasets import load_digits

import cl_jax
from cl_jax.experiment import compiled
from cl_jax.experiment.accuracy import deploy
from cl_jax.experiment.batches import index_batches
from cl_jax.experiment.build import state_shapes
from cl_jax.experiment.defaults import shared_config
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request import make_request
from cl_jax.experiment.sequence import Listener, SequenceLoop
from cl_jax.experiment.streams import StreamLoop
from cl_jax.experiment.trials import run_stacked
from cl_jax.experiment.user_code import UserCode
from cl_jax.methods.names import NAMES
from cl_jax.models.flax_modules import adapt
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.checkpoints import Checkpoints
from cl_jax.storage.stored_arrays import Checkpoint
from cl_jax.training.loop import Saver
from cl_jax.training.predicting import predict_context
from cl_jax.training.state import StepInfo, blank_state, stage_number

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "run.py")]
SMALL = {"epochs": 4, "reference": "none", "model.widths": [48, 48], "train.batch_size": 32}
METHODS = tuple(NAMES)
CLOSED_FORMS = ("ridge", "ncm", "slda", "fecam", "ranpac")
QUICK = ["--epochs", "3", "--reference", "none", "--set", "model.widths=[48,48]"]


@cache
def digits():
    bunch = load_digits()
    return bunch.images.astype(np.uint8), bunch.target


def digit_arrays(classes=range(10), count=None):
    images, labels = digits()
    rows = np.flatnonzero(np.isin(labels, classes))[:count]
    train = rows[np.arange(len(rows)) % 4 > 0]
    test = rows[::4]
    return {"x_train": images[train], "y_train": labels[train], "x_test": images[test], "y_test": labels[test]}


def unequal_tasks():
    """The tasks have 3, 2, 3 and 2 classes, and no batch size divides the number of their examples."""
    sizes = {(0, 1, 2): 411, (3, 4): 230, (5, 6, 7): 333, (8, 9): 301}
    return [digit_arrays(classes, count) for classes, count in sizes.items()]


def small_run(method, data=None, *, out=None, model=None, optimizer=None, strategies=(), **settings):
    """Return the first seed's results. The keys of the settings have a double underscore in place of the dot."""
    small = {key: value for key, value in SMALL.items() if model is None or key != "model.widths"}
    settings = small | {key.replace("__", "."): value for key, value in settings.items()}
    out = out or tempfile.mkdtemp(dir=".")
    objects = {"model": model, "optimizer": optimizer, "strategies": list(strategies)}
    return cl_jax.run(method, data=data, out=out, settings=settings, **objects)["runs"][0]


def after_each_save(monkeypatch, action):
    """Call `action` with the cursor of each checkpoint that is saved. A test can strike there, as a crash would."""
    save = Checkpoints.save

    def save_and_act(self, checkpoint):
        save(self, checkpoint)
        action(checkpoint.record["cursor"])

    monkeypatch.setattr(Checkpoints, "save", save_and_act)


def fail_next_restore(monkeypatch, error):
    """Make the next read of a checkpoint raise `error`. Return a list that is empty once it has."""
    errors = [error]

    def fail_once(*arguments, restore=ocp.Checkpointer.restore):
        if errors:
            raise errors.pop()
        return restore(*arguments)

    monkeypatch.setattr(ocp.Checkpointer, "restore", fail_once)
    return errors


class Killed(BaseException):
    pass


def resumed_run(is_killed, method, data=None, **options):
    """Kill a `small_run` at the first cursor that `is_killed`, and return the results of running it again."""

    def strike(cursor):
        if is_killed(cursor):
            raise Killed

    out = tempfile.mkdtemp(dir=".")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Killed):
        after_each_save(patch, strike)
        small_run(method, data, out=out, checkpoint_every=0, **options)
    return small_run(method, data, out=out, **options)


def config_of(**given):
    """Return the settings that decide a command's tasks."""
    return shared_config(make_request(given))


def make_job(method, data=None, *, module=None, optimizer=None, strategies=(), **settings):
    """The keys of the settings have a double underscore in place of the dot."""
    custom = UserCode(module and adapt(module), optimizer=optimizer, strategies=tuple(strategies))
    given = SMALL | {"method": method, "out": "unused"} | {key.replace("__", "."): v for key, v in settings.items()}
    study = prepare(make_request(given | ({"data": [f"d{i}" for i in range(len(data))]} if data else {})), custom, data)
    (chosen,) = study.candidates[method]
    return study.job(chosen, chosen.seeds[0])


def set_steps_per_chunk(monkeypatch, steps):
    """A run can save only between chunks, and a small task would be a single one."""
    monkeypatch.setattr("cl_jax.experiment.job.steps_per_chunk", lambda network, batch_size: steps)


def first_state(job):
    return open_loop(job).state


def shapes_of(job):
    return state_shapes(job.trainer, job.capacity)


def first_batch(job, task, split="train", size=8):
    return job.data.batch(
        job.feed.resident, index_batches({task: getattr(job.tasks[task], split)}, size, size)[0], False
    )


def batches_of_run(job, task, epoch):
    """Return the batches of one epoch of the main stage, in the order in which `run` takes them."""
    rows = job.batches([task], "train", (job.seed, task, stage_number("fit"), 0, epoch))
    return [job.data.batch(job.feed.resident, index, False) for index in rows]


def context_in(job, learner, task, mode):
    """Return what a method's hooks would be given within a task."""
    state = blank_state(jax.random.key(job.seed), job.classes_after(task))._replace(task=np.int32(task))
    return job.network.context(job.method, jax.device_put(learner), StepInfo.of(state), mode)


def learned_by(predictor):
    """Return the learner with which a loaded run predicts."""
    return predictor._state.learner


def train_stacked(jobs, stores, interval=np.inf, before=lambda session: None):
    """Train jobs side by side under `vmap`, and return their sessions."""
    sessions = []

    def work(job, store, fit):
        sessions.append(session := open_loop(job, store, interval, fit=fit))
        before(session)
        session.learn()

    run_stacked([partial(work, job, store) for job, store in zip(jobs, stores, strict=True)])
    return sessions


class MemoryCheckpoints:
    """It keeps every checkpoint in memory."""

    def __init__(self, start=None):
        self.start = start
        self.saved = []

    def save(self, checkpoint):
        self.saved.append(Checkpoint(jax.tree.map(np.array, checkpoint.arrays), json.dumps(checkpoint.record)))

    def latest(self):
        return self.start and Checkpoint(jax.tree.map(np.array, self.start.arrays), json.loads(self.start.record))


def open_loop(job, checkpoints=None, interval=np.inf, listener=None, fit=None):
    loop_type = StreamLoop if job.config.is_stream else SequenceLoop
    saver = Saver(checkpoints or MemoryCheckpoints(), interval, StopRequest())
    return loop_type(job, saver, listener or Listener(), fit or compiled.fit)


class Trained(Listener):
    """It trains a job, and keeps the state after each task."""

    def __init__(self, job, start=None, interval=np.inf, after_task=lambda: None, fit=None):
        self.job = job
        self.checkpoints = MemoryCheckpoints(start)
        self.after_task = after_task
        self.states = []
        self.observations = []
        self.session = open_loop(job, self.checkpoints, interval, self, fit)
        self.session.learn()
        self.learners = [state.learner for state in self.states]
        self.record = {key: value for key, value in self.session.record.items() if key != "cost"}
        self.accuracy = self.record["accuracy"]

    def task_ended(self, task, accuracies):
        self.states.append(jax.tree.map(np.array, self.session.state))
        self.observations.append(self.after_task())

    def deployed(self, after):
        """Return the state that predicts after a task."""
        job = self.job
        return deploy(job.network, job.devices, job.method, job.after(self.states[after], after))

    def outputs(self, task, after, rows=slice(None)):
        """Run a task's test data through the network as it was after another task."""
        batch = jax.tree.map(lambda x: x[rows] if x.ndim else x, first_batch(self.job, task, "test", 40))
        return _predict(self.job.network, self.job.method, self.deployed(after), batch)


@jax.jit(static_argnums=0)
def _predict(network, method, state, batch):
    return predict_context(network, method, state).forward(batch)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def results_in(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return json.loads(Path(folder, "results.json").read_text(), parse_constant=refuse)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def python(*arguments, devices=1, **options):
    """Run a new process that can import the checkout."""
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": flags}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, **options)
