"""No process loses another's change, and what is forgotten stays nowhere: in no version, copy or cache."""

import errno
import os
import pickle
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest

from cl_jax import Classifier, InputError
from tests.classifier.helpers import done, normals, saved, xy
from tests.helpers import snapshot

JAN = normals(40, 0, 4)
FEB = normals(30, 0, 4, seed=1)
SECRET = normals(10, 8, seed=2).assign(y="secret")
TEXTS = pd.DataFrame(
    {
        "body": ["apple pear", "plum fig", "saw drill", "file axe", "owl wren", "gull crow"],
        "team": ["fruit", "fruit", "tool", "tool", "bird", "bird"],
    }
)


@pytest.fixture
def model(cli):
    """A folder whose two latest versions hold the secret rows."""
    for name, frame in {"jan": JAN, "secret": SECRET, "feb": FEB}.items():
        done(cli, "learn", "model", saved(frame, f"{name}.csv"), "--label", "y", "--head", "ncm")
    return "model"


def holds_secret(folder):
    return any(b'"secret"' in path.read_bytes() for path in Path(folder, "versions").iterdir())


def cached_count():
    count = 0
    for path in Path(os.environ["CL_JAX_CACHE"]).rglob("*.sqlite"):
        with closing(sqlite3.connect(path)) as database:
            count += database.execute("SELECT count(*) FROM features").fetchone()[0]
    return count


@pytest.mark.parametrize("change", ["forget model secret.csv", "edit model --rename a=c", "undo model"])
def test_save_refuses_a_folder_that_has_changed_since_load(cli, model, change):
    mine = pickle.loads(pickle.dumps(Classifier.load(model)))
    done(cli, *change.split())
    before = snapshot(model)
    mine.partial_fit(*xy(normals(5, 0, seed=3))).save("elsewhere")
    with pytest.raises(InputError, match="has changed since"):
        mine.save(Path("elsewhere", "..", model))
    assert snapshot(model) == before


def test_save_refuses_a_folder_that_has_changed_since_the_last_save(cli):
    mine = Classifier(head="ncm").fit(*xy(JAN)).save("model")
    mine.partial_fit(*xy(FEB)).save("model")
    done(cli, "learn", "model", saved(SECRET, "secret.csv"))
    with pytest.raises(InputError, match="has changed since"):
        mine.save("model")


@pytest.mark.parametrize("by_way_of_the_backup", [False, True])
def test_rows_forgotten_in_python_leave_every_folder_that_is_saved_to(cli, model, by_way_of_the_backup):
    shutil.copytree(model, "backup")
    assert holds_secret("backup")
    mine = Classifier.load(model).forget(*xy(SECRET)).save("backup")
    if by_way_of_the_backup:
        mine = Classifier.load("backup")
    mine.save(model)
    for folder in ("backup", model):
        assert not holds_secret(folder) and "nothing to undo" in cli("undo", folder)[2]

    mine.rename({"a": "c"}).save(model)
    done(cli, "undo", model)
    assert Classifier.load(model).classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize("head", ["ncm", "fecam"])
@pytest.mark.parametrize("in_python", [False, True])
def test_forget_erases_a_dropped_class_from_the_older_versions(cli, head, in_python):
    for name, frame in {"jan": JAN, "secret": SECRET, "feb": FEB}.items():
        done(cli, "learn", "model", saved(frame, f"{name}.csv"), "--label", "y", "--head", head)
    done(cli, "edit", "model", "--drop", "secret")
    assert holds_secret("model")
    assert "example 1 was never learned" in cli("forget", "model", "secret.csv", "secret.csv")[2]

    rows = pd.concat([SECRET, FEB[:2]])
    if in_python:
        Classifier.load("model").forget(*xy(rows)).save("model")
    else:
        assert "Forgot 12 example(s)" in done(cli, "forget", "model", saved(rows, "rows.csv"))
        done(cli, "undo", "model", "--past-forget")
    assert not holds_secret("model") and Classifier.load("model").class_count_.tolist() == [34, 34]
    assert "never learned" in cli("forget", "model", "secret.csv")[2]


@pytest.mark.parametrize("command", ["history model", "predict model jan.csv", "forget model secret.csv"])
def test_the_next_command_removes_the_versions_that_a_killed_forget_left(cli, model, command):
    shutil.copytree("model/versions", "old")
    done(cli, "forget", model, "secret.csv")
    shutil.copytree("old", "model/versions", dirs_exist_ok=True)
    assert holds_secret(model)
    cli(*command.split())
    assert not holds_secret(model) and Classifier.load(model).classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize(("command", "status"), [("forget model secret.csv", 1), ("undo model", 0)])
def test_an_old_version_that_cannot_be_removed_is_named_and_the_change_stands(cli, model, monkeypatch, command, status):
    def unlink(path, missing_ok=False, unlink=Path.unlink):
        if path.suffix == ".npz":
            raise PermissionError(errno.EACCES, "The file is in use")
        unlink(path, missing_ok)

    before = done(cli, "history", model)
    with monkeypatch.context() as patched:
        patched.setattr(Path, "unlink", unlink)
        outcome, _, message = cli(*command.split())
    assert outcome == status and "cannot be removed (The file is in use)" in message and "as it was" not in message
    after = done(cli, "history", model)
    assert after != before and len([*Path(model, "versions").iterdir()]) == after.count(" yes ")


@pytest.fixture
def texts(cli, tiny):
    """A folder that has learned four texts. The two of `birds.csv` are new to it."""
    tiny.write_bert()
    saved(TEXTS[4:], "birds.csv")
    reading = ["--label", "team", "--text", "body", "--backbone", "bert", "--head", "ncm"]
    done(cli, "learn", "model", saved(TEXTS[:4], "first.csv"), *reading)


@pytest.mark.parametrize("removal", ["undo model", "edit model --drop bird", "forget model birds.csv"])
def test_texts_that_leave_the_model_leave_the_feature_cache(cli, texts, removal):
    done(cli, "learn", "model", "birds.csv")
    assert cached_count() == 6
    done(cli, *removal.split())
    assert cached_count() == 4


def test_forget_erases_dropped_texts_from_the_older_versions(cli, texts):
    done(cli, "learn", "model", "birds.csv")
    done(cli, "edit", "model", "--drop", "bird")
    assert "Forgot 2 example(s)" in done(cli, "forget", "model", "birds.csv") and cached_count() == 4
    assert Classifier.load("model").undo(past_forget=True).classes_.tolist() == ["fruit", "tool"]


def test_forget_erases_cached_features_even_of_texts_that_the_model_lacks(cli, texts):
    Classifier.load("model").partial_fit(TEXTS[4:], TEXTS.team[4:])
    assert cached_count() == 6
    assert "never learned" in cli("forget", "model", "birds.csv")[2]
    assert cached_count() == 4


def test_a_dry_run_says_what_would_be_learned_and_keeps_nothing(cli, texts):
    before = snapshot("model")
    assert "learned 2 example(s)" in done(cli, "learn", "model", "birds.csv", "--dry-run")
    assert snapshot("model") == before and cached_count() == 4
    done(cli, "learn", "new", saved(JAN, "jan.csv"), "--label", "y", "--dry-run")
    assert not Path("new").exists()
