"""Small runs on the bundled digits, through public names, and the places at which a test can inject a fault."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from functools import cache
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from sklearn.datasets import load_digits

import cl_jax
from cl_jax.methods.names import NAMES
from cl_jax.storage.checkpoints import Checkpoints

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


def set_steps_per_chunk(monkeypatch, steps):
    """A run can save only between chunks, and a small task would be a single one."""
    monkeypatch.setattr("cl_jax.experiment.job.steps_per_chunk", lambda network, batch_size: steps)


def learned_by(predictor):
    """Return the learner with which a loaded run predicts."""
    return predictor._state.learner


def spied_batches(method, data=None, **options):
    """Return the results of a `small_run`, and the task and batch of each step, as a user's method sees them."""
    steps = []

    class Spy(cl_jax.Strategy):
        takes_streams = True

        def observe(self, learner, step, ctx):
            seen = (ctx.task, step.batch.inputs, step.batch.labels, step.batch.weight)
            jax.debug.callback(lambda *arrays: steps.append([np.array(array) for array in arrays]), *seen, ordered=True)
            return learner

    run = small_run(method, data, strategies=[Spy()], **options)
    jax.effects_barrier()
    return run, [(int(task), tuple(batch)) for task, *batch in steps]


def shipped_defaults(benchmark, scenario, method):
    """Return the tuned settings that the package ships for a method, whose parts may be joined in either way."""
    by_method = tomllib.loads((ROOT / "cl_jax" / "experiment" / "tuned.toml").read_text())[benchmark][scenario]
    return by_method.get(method) or by_method[method.replace("_", "+", 1)]


def edit_manifest(folder, **facts):
    """Change a folder's facts, as an earlier release would have left them. The first format needs no checksum."""
    path = Path(folder, "cl_jax.json")
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    manifest["facts"] |= facts
    path.write_text(json.dumps(manifest))


def checkpoint_record(folder):
    """Return the record of the newest checkpoint in a folder of checkpoints."""
    newest = max(Path(folder).iterdir(), key=lambda path: int(path.name))
    return json.loads((newest / "record" / "metadata").read_text())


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
