"""Small runs on the bundled digits, and a view into the engine while they train."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

import jax
import numpy as np
from sklearn.datasets import load_digits

from cl_jax.experiment.job.batches import index_batches
from cl_jax.experiment.evaluation.accuracy import deploy
from cl_jax.experiment.job.job import Listener, StopRequest
from cl_jax.experiment.stacking import drive
from cl_jax.experiment.evaluation.record import learn_sequence
from cl_jax.experiment.job.session import Session
from cl_jax.experiment.custom import Custom
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request.request import make_request
from cl_jax.experiment.request.defaults import candidates
from cl_jax.storage.checkpoints import Checkpoint
from cl_jax.training.building import build_method

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, str(ROOT / "run.py")]
SMALL = {"epochs": 4, "reference": "none", "model.widths": [48, 48], "train.batch_size": 32}
CLOSED_FORMS = ("ncm", "slda", "fecam", "ranpac")
QUICK = ["--epochs", "3", "--reference", "none", "--set", "model.widths=[48,48]"]


@cache
def digits():
    bunch = load_digits()
    return bunch.images.astype(np.uint8), bunch.target


def digit_arrays(classes=range(10), count=None):
    images, labels = digits()
    rows = np.flatnonzero(np.isin(labels, classes))[:count]
    train, test = rows[np.arange(len(rows)) % 4 > 0], rows[::4]
    return {"x_train": images[train], "y_train": labels[train], "x_test": images[test], "y_test": labels[test]}


def unequal_tasks():
    """3, 2, 3 and 2 classes, and no number of examples that a batch size divides."""
    sizes = {(0, 1, 2): 411, (3, 4): 230, (5, 6, 7): 333, (8, 9): 301}
    return [digit_arrays(classes, count) for classes, count in sizes.items()]


def make_job(method, data=None, custom=None, **settings):
    """Keys are written with a double underscore for the dot."""
    custom = custom or Custom()
    given = SMALL | {"method": method, "out": "unused"} | {key.replace("__", "."): v for key, v in settings.items()}
    study = prepare(make_request(given | ({"data": [f"d{i}" for i in range(len(data))]} if data else {})), custom, data)
    (chosen,) = candidates(study.choices[method])
    return study.job(build_method(method, chosen, custom.strategies), chosen, chosen["seeds"][0])


class MemoryCheckpoints:
    """Keeps every checkpoint."""

    def __init__(self, start=None):
        self.start, self.saved = start, []

    def save(self, checkpoint):
        self.saved.append(Checkpoint(jax.tree.map(np.array, checkpoint.arrays), json.dumps(checkpoint.record)))

    def latest(self):
        return self.start and Checkpoint(jax.tree.map(np.array, self.start.arrays), json.loads(self.start.record))


class Trained(Listener):
    """Trains a job, and keeps its learner after each task."""

    def __init__(self, job, start=None, interval=np.inf, after_task=lambda: None):
        self.job, self.checkpoints, self.after_task = job, MemoryCheckpoints(start), after_task
        self.learners, self.observations = [], []
        self.session = Session(job, self.checkpoints, interval, StopRequest(), self)
        assert drive([learn_sequence(self.session)]) == [None]
        self.record = {key: value for key, value in self.session.record.items() if key != "cost"}
        self.accuracy = self.record["accuracy"]

    def task_ended(self, task, accuracies):
        self.learners.append(jax.tree.map(np.array, self.session.state.learner))
        self.observations.append(self.after_task())

    def outputs(self, task, after, rows=slice(None)):
        """On a task's test data, with the learner as it was after another."""
        job, clock = self.job, self.job.clock(after)
        index = index_batches({task: job.tasks[task].test}, 40, 40)[0, rows]
        learner = deploy(job.network, job.method, job.tables, self.learners[after], clock)
        return _predict(job.network, job.method, job.tables, job.feed.resident, learner, index, clock)


@jax.jit(static_argnums=0)
def _predict(network, method, tables, pool, learner, index, clock):
    return network.context(method, learner, clock, "predict").forward(tables.batch(pool, index, False))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def results_in(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not strict JSON")

    return json.loads(Path(folder, "results.json").read_text(), parse_constant=refuse)


def snapshot(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def python(*arguments, devices=1, **options):
    """A new process that can import the checkout."""
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count={devices}"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": flags}
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400, **options)
