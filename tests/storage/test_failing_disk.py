"""A read that fails removes nothing, and a rename is on the disk before the command goes on."""

import errno
import io
import itertools
import os
import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
import pytest

import cl_jax
from tests.classifier.helpers import done, normals, saved
from tests.helpers import QUICK, digit_arrays, fail_next_restore, snapshot

JOB = ["--method", "sgd", *QUICK, "--out", "run", "--data", "jan.npz"]
READS = [(io, "open"), (os, "stat"), (os, "listdir"), (os, "scandir")]


@pytest.fixture
def classifier(cli):
    done(cli, "learn", "run", saved(normals(20, 0, 4), "jan.csv"), "--label", "y", "--head", "ncm")
    done(cli, "learn", "run", saved(normals(20, 0, 4, 8, seed=1), "feb.csv"))
    saved(normals(20, 0, 4, 8, 12, seed=2), "mar.csv")


@pytest.fixture
def experiment(cli):
    np.savez("jan.npz", **digit_arrays([0, 1], 80))
    np.savez("feb.npz", **digit_arrays([2, 3], 80))
    done(cli, *JOB)


def with_each_read_failing(cli, monkeypatch, *command):
    """Run the command on a new copy of `run` for each read in there, with that read failing. Yield the outcomes."""
    shutil.copytree("run", "original")
    folder = Path("run").absolute()
    for failing in itertools.count():
        reads = itertools.count()

        def flaky(read, reads=reads, failing=failing):
            def wrapper(path=".", *arguments, **options):
                is_stored = isinstance(path, str | Path) and Path(path).absolute().is_relative_to(folder)
                if is_stored and next(reads) == failing:
                    raise OSError(errno.EIO, os.strerror(errno.EIO), str(path))
                return read(path, *arguments, **options)

            return wrapper

        with monkeypatch.context() as patched:
            for module, name in READS:
                patched.setattr(module, name, flaky(getattr(module, name)))
            patched.setattr("builtins.open", io.open)
            outcome = cli(*command)
        if next(reads) <= failing:
            assert failing > 5
            return
        yield outcome
        shutil.rmtree("run")
        shutil.copytree("original", "run")


@pytest.mark.slow
def test_no_failed_read_costs_a_classifier_a_version(cli, monkeypatch, classifier):
    before = snapshot("run/versions")
    for status, _, message in with_each_read_failing(cli, monkeypatch, "learn", "run", "mar.csv"):
        assert "damaged" not in message and (status == 0 or "Input/output error" in message)
        assert before.items() <= snapshot("run/versions").items()
        assert cl_jax.Classifier.load("run").classes_.tolist() == ([*"abcd"] if status == 0 else [*"abc"])


@pytest.mark.slow
def test_no_failed_read_changes_a_finished_experiment(cli, monkeypatch, experiment):
    before = snapshot("run/checkpoints") | snapshot("run/kept")
    for status, _, message in with_each_read_failing(cli, monkeypatch, *JOB):
        assert "damaged" not in message and (status == 0 or "Input/output error" in message)
        assert snapshot("run/checkpoints") | snapshot("run/kept") == before


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, os.strerror(errno.EIO)),
        ValueError(f"FAILED_PRECONDITION: Error reading a file [OS error 116: {os.strerror(errno.ESTALE)}]"),
        FileNotFoundError("Checkpoint not found"),
    ],
)
def test_one_failed_read_of_a_checkpoint_is_not_damage(cli, monkeypatch, experiment, error):
    before = snapshot("run/checkpoints")
    errors = fail_next_restore(monkeypatch, error)
    assert "damaged" not in cli(*JOB)[2]
    assert not errors and snapshot("run/checkpoints") == before


def test_the_finished_model_outlasts_a_save_that_cannot_read_its_record(cli, monkeypatch, experiment):
    finished = max(Path("run/checkpoints/seed-0").absolute().iterdir(), key=lambda path: int(path.name))
    saves = []

    def save(*arguments, save=ocp.Checkpointer.save):
        saves.append(save(*arguments))
        if len(saves) == 3:
            raise KeyboardInterrupt

    def read_bytes(path, read_bytes=Path.read_bytes):
        if saves and path.is_relative_to(finished):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return read_bytes(path)

    with monkeypatch.context() as patched:
        patched.setattr(ocp.Checkpointer, "save", save)
        patched.setattr(Path, "read_bytes", read_bytes)
        assert cli(*JOB, "feb.npz", "--checkpoint-every", 0)[0] == 130
    assert sorted(cl_jax.load("run").class_names()) == ["0", "1"]


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot sync a folder")
@pytest.mark.parametrize(("product", "source"), [("classifier", "mar.csv"), ("experiment", "feb.npz")])
def test_every_rename_is_followed_by_a_sync_of_its_folder(cli, monkeypatch, request, product, source):
    request.getfixturevalue(product)
    renames = []
    unsynced = {}

    def watched(rename):
        def wrapper(source, target):
            rename(source, target)
            if Path(target).absolute().is_relative_to(Path("run").absolute()):
                renames.append(target)
                unsynced[Path(target).parent.stat().st_ino] = target

        return wrapper

    def fsync(descriptor, fsync=os.fsync):
        fsync(descriptor)
        unsynced.pop(os.fstat(descriptor).st_ino, None)

    monkeypatch.setattr(os, "rename", watched(os.rename))
    monkeypatch.setattr(os, "replace", watched(os.replace))
    monkeypatch.setattr(os, "fsync", fsync)
    done(cli, "learn", "run", source)
    assert len(renames) >= 2 and not unsynced


def test_a_change_whose_folder_cannot_be_synced_is_not_denied(cli, monkeypatch, classifier):
    def fsync(descriptor):
        if os.path.samestat(os.fstat(descriptor), Path("run").stat()):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fsync", fsync)
    status, _, message = cli("learn", "run", "mar.csv")
    assert status == 1 and "The model has changed" in message
    assert len(cl_jax.Classifier.load("run").classes_) == 4
