"""A look inside an experiment's loop. Only the tests of single algorithms use this."""

import json
from functools import partial

import jax
import numpy as np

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
from cl_jax.models.flax_modules import adapt
from cl_jax.runtime.signals import StopRequest
from cl_jax.storage.stored_arrays import Checkpoint
from cl_jax.training.loop import Saver
from cl_jax.training.predicting import predict_context
from cl_jax.training.state import StepInfo, blank_state, stage_number
from tests.helpers import SMALL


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
