"""The classifier's commands, and its folder."""

import errno
import json
import os
import re
import shutil
import stat
import subprocess
from pathlib import Path

import filelock
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import precision_score, recall_score

import cl_jax
from cl_jax import Classifier
from cl_jax.heads.ridge import MAPS
from tests.classifier.helpers import content_of, done, normals, predicted, saved, xy
from tests.helpers import COMMAND, ROOT, python, results_in, snapshot

JAN = normals(200, 0, 4)
FEB = normals(90, 0, 4, 8, seed=1)
NEW = normals(150, 0, 4, 8, seed=2)


@pytest.fixture(autouse=True)
def files(own_folder, monkeypatch):
    for name, feature_map in MAPS.items():
        monkeypatch.setitem(MAPS, name, feature_map._replace(waves=128))
    for name, frame in {"jan": JAN, "feb": FEB, "new": NEW}.items():
        saved(frame, f"{name}.csv")


@pytest.fixture
def model(cli):
    done(cli, "learn", "model", "jan.csv", "--label", "y")
    return "model"


def shares(path="model"):
    return Classifier.load(path).predict_proba(NEW)


def test_learn_takes_every_row_and_says_what_its_accuracy_rests_on(cli):
    output = done(cli, "learn", "model", "jan.csv", "--label", "y")
    assert re.search(r"cross-validation: 9\d\.\d% of 200 example", output) and "holds 200 example(s)" in output
    assert "1 new class(es): c" in done(cli, "learn", "model", "feb.csv")
    assert_allclose(shares(), Classifier().fit(*xy(JAN)).partial_fit(*xy(FEB)).predict_proba(NEW), atol=1e-9)
    before = snapshot("model")
    assert "skipped 90" in done(cli, "learn", "model", saved(FEB.sample(frac=1, random_state=0), "again.csv"))
    assert snapshot("model") == before
    assert "no accuracy yet" in done(cli, "learn", "model", saved(NEW[:1].assign(y="d"), "one.csv"))
    assert "holds 291 example(s) of 4 class(es)" in done(cli, "learn", "model", "one.csv")


def test_predict_gives_the_top_classes_keeps_columns_and_declines(cli, model):
    saved(pd.concat([NEW[:40], NEW[:1].assign(x=500)]).assign(ticket=["=1+1", *range(40)]), "new.csv")
    rows = predicted(cli, model, "new.csv", "--top", 3, "--keep", "ticket", "--unknown")
    header = "file ticket class confidence class_2 confidence_2 class_3 confidence_3 novelty best_guess"
    assert [*rows[0]] == header.split() and (rows[0]["ticket"], rows[0]["class_3"]) == ("'=1+1", "")
    assert_allclose([float(row["confidence_2"]) for row in rows[:40]], shares()[:40].min(1), atol=1e-4)
    assert rows[-1]["class"] == "" != rows[-1]["best_guess"]
    # The share is promised for new rows of the known classes. Learned rows are more familiar, so fewer are declined.
    saved(normals(1000, 0, 4, seed=3), "fresh.csv")
    for share in (0.05, 0.3):
        declined = [not row["class"] for row in predicted(cli, model, "fresh.csv", "--decline", share)]
        assert np.mean(declined) == pytest.approx(share, abs=2.5 * (share * (1 - share) / len(JAN)) ** 0.5)
    assert [*predicted(cli, model, "new.csv")[0]] == ["file", "class", "confidence"]


def test_evaluate_agrees_with_scikit_learn_and_shows_examples_only_in_a_report(cli, model):
    saved(NEW.replace({"y": {"c": "<script>"}}), "new.csv")
    before = snapshot(".")
    truth = NEW.y.replace("c", "<script>")
    guesses = Classifier.load(model).predict(NEW)
    figures = json.loads(done(cli, "evaluate", model, "new.csv", "--json"))
    assert snapshot(".") == before and figures["unknown_classes"] == ["<script>"]
    assert (figures["accuracy"], figures["examples"]) == (np.mean(guesses == truth), 150)
    for key, score in {"precision": precision_score, "recall": recall_score}.items():
        assert_allclose(
            [own[key] for own in figures["classes"][:2]], score(truth, guesses, labels=["a", "b"], average=None)
        )
    assert figures["confusions"][0] == {"true": "<script>", "predicted": "b", "count": 50}
    assert "Commonest confusions" in done(cli, "evaluate", model, "new.csv", "--report")
    page = Path("report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page and "<q>x: " in page


def test_edits_are_listed_and_taken_back_in_turn(cli, model):
    states = [shares()]
    for command in (["learn", model, "feb.csv"], ["edit", model, "--rename", "c=B"], ["edit", model, "--drop", "a"]):
        output = done(cli, *command)
        states.append(shares())
    assert "`forget`, given those rows, removes the rest" in output and Classifier.load(model).classes_ == ["b"]
    assert_allclose(
        states[2],
        Classifier().fit(*xy(JAN)).partial_fit(FEB[["x", "z"]], FEB.y.replace("c", "b")).predict_proba(NEW),
        atol=1e-9,
    )
    assert [line.split()[3] for line in done(cli, "history", model).splitlines()[1:]] == ["learn"] * 2 + ["edit"] * 2
    for state in states[-2::-1]:
        done(cli, "undo", model)
        assert_allclose(shares(), state, atol=1e-12)
    assert "nothing to undo" in cli("undo", model)[2] and len([*Path(model, "versions").iterdir()]) == 1


def test_report_says_what_the_classifier_holds_and_shows_no_example(cli, model):
    done(cli, "learn", model, saved(FEB.replace({"y": {"c": "<c>"}}), "feb.csv"))
    output = done(cli, "report", model)
    assert "holds 290 example(s) of 3 class(es)" in output and "a (130), b (130), <c> (30)" in output
    assert re.search(r"cross-validation: 9\d\.\d% of the latest 290 ", output)
    page = Path(model, "report.html").read_text()
    assert all(text in page for text in ("ridge", "&lt;c&gt;", "jan.csv", "feb.csv")) and "<c>" not in page
    assert Classifier.load(model).report("python.html").read_text() == page
    done(cli, "undo", model)
    assert "of the latest 200 " in done(cli, "report", model, "--out", "pages") and Path("pages/report.html").exists()


def test_the_python_object_does_what_the_commands_do(cli, model):
    done(cli, "learn", model, "feb.csv")
    done(cli, "edit", model, "--rename", "a=first", "--drop", "b")
    mine = Classifier().learn(Path("jan.csv"), label="y").save("mine").learn(FEB).save("mine")
    mine.edit(rename={"a": "first"}, drop=["b"]).save("mine")
    assert_allclose(mine.predict_proba(NEW), shares(), atol=1e-9)
    figures = json.loads(done(cli, "evaluate", model, "new.csv", "--json"))
    for scored in (mine.evaluate("new.csv"), mine.evaluate(NEW), mine.evaluate(*xy(NEW), report="pages")):
        assert scored["classes"] == figures["classes"] and scored["accuracy"] == figures["accuracy"]
    assert "<q>x: " in Path("pages/report.html").read_text()

    assert [change["examples"] for change in mine.history()] == [200, 290, 160]
    assert [change["action"] for change in Classifier.load(model).history()] == ["learn", "learn", "edit"]
    done(cli, "undo", model)
    assert_allclose(mine.undo().predict_proba(NEW), shares(), atol=1e-9)
    assert_allclose(shares("mine"), shares(), atol=1e-9)


def test_undo_in_python_takes_back_only_what_this_model_knows_of(cli, model):
    done(cli, "learn", model, "feb.csv")
    mine = Classifier.load(model)
    before = snapshot(model)
    assert mine.partial_fit(*xy(NEW)).undo().class_count_.sum() == 290 and snapshot(model) == before
    with pytest.raises(cl_jax.InputError, match="forget cannot be undone"):
        Classifier.load(model).forget(*xy(JAN[:3])).undo()
    done(cli, "learn", model, "new.csv")
    with pytest.raises(cl_jax.InputError, match="has changed since"):
        mine.undo()


def test_forget_reaches_the_older_versions(cli):
    saved(first := JAN.assign(shop=["secret shop"] * 3 + ["north"] * 197), "jan.csv")
    done(cli, "learn", "model", "jan.csv", "--label", "y")
    expected = Classifier.load("model").forget(*xy(first[:3])).predict_proba(first)
    done(cli, "learn", "model", "feb.csv")
    assert b"secret shop" in content_of("model")
    done(cli, "forget", "model", saved(pd.concat([first[:3], FEB[:2]]), "customer.csv"))
    assert b"secret shop" not in content_of("model") and "forget cannot be undone" in cli("undo", "model")[2]
    done(cli, "undo", "model", "--past-forget")
    assert_allclose(Classifier.load("model").predict_proba(first), expected, atol=1e-9)
    assert done(cli, "history", "model").splitlines()[-1].split()[3:5] == ["forget", "197"]


def test_saving_after_a_forget_in_python_leaves_no_older_version(model):
    Classifier.load(model).forget(*xy(JAN[:3])).save(model)
    assert len([*Path(model, "versions").iterdir()]) == 1


def test_the_history_keeps_to_its_budget(cli, model, monkeypatch):
    monkeypatch.setattr(
        "cl_jax.storage.folder.BUDGET_BYTES", 3.5 * next(Path(model, "versions").iterdir()).stat().st_size
    )
    for row in range(5):
        done(cli, "learn", model, saved(JAN[row : row + 1], "one.csv"))
    assert [cli("undo", model)[0] for _ in range(3)] == [0, 0, 2]


@pytest.mark.parametrize("begin", [["learn", "model"], ["--out", "model", "--method", "slda", "--data"]])
def test_no_example_and_no_path_is_stored(cli, begin, tiny):
    people = JAN.assign(mail=[f"person{n}@example.org" for n in JAN.index], salary=(50_000.25 + 977 * JAN.index % 4001))
    done(cli, *begin, Path(saved(people, "people.csv")).absolute(), "--label", "y")
    tiny.write_bert()
    texts = tiny.write_texts("texts.csv", ["fruit", "tool"], 20)
    done(
        cli,
        *(word.replace("model", "texts") for word in begin),
        "texts.csv",
        "--label",
        "team",
        "--text",
        "body",
        "--backbone",
        "bert",
    )
    if "--out" in begin:
        done(cli, "report", "model")
        assert "class scenario" in Path("model/report.html").read_text() and Path("model/classifier.html").exists()
    stored = content_of("model") + content_of("texts")
    private = ["example.org", str(Path.cwd()), *map(str, people.salary[:20]), *(text[:25] for text, _ in texts)]
    assert [text for text in private if text.encode() in stored] == []


def test_texts_under_a_new_name_are_a_correction(cli, tiny):
    tiny.write_bert()
    tiny.write_texts("texts.csv", ["fruit", "tool"], 20)
    done(cli, "learn", "model", "texts.csv", "--label", "team", "--text", "body", "--backbone", "bert")
    tools = pd.read_csv("texts.csv").query("team == 'tool'").drop_duplicates()
    assert f"{len(tools)} moved from 'tool' to 'kit'" in done(
        cli, "learn", "model", saved(tools.assign(team="kit"), "kit.csv")
    )
    assert {row["class"] for row in predicted(cli, "model", "kit.csv")} == {"kit"}


def test_the_column_of_texts_may_get_its_name_later_and_change_it(cli, tiny):
    tiny.write_bert()
    tiny.write_texts("texts.csv", ["fruit", "tool"], 20)
    frame = pd.read_csv("texts.csv").drop_duplicates("body")[["body", "team"]]
    Classifier("bert").fit(frame.body[:6].tolist(), frame.team[:6].tolist()).save("model")
    done(cli, "learn", "model", saved(frame[6:12].assign(id=1), "a.csv"), "--label", "team", "--text", "body")
    later = frame.assign(message=frame.body, body="the owl")
    assert "holds 18 example" in done(cli, "learn", "model", saved(later[12:18], "b.csv"), "--text", "message")
    rows = predicted(cli, "model", saved(later, "all.csv"))
    confidences = Classifier.load("model").predict_proba(frame.body.tolist()).max(axis=1)
    assert_allclose([float(row["confidence"]) for row in rows], confidences, atol=2e-4)
    done(cli, "forget", "model", saved(later[:2], "gone.csv"))
    done(cli, "undo", "model", "--past-forget")
    assert Classifier.load("model").class_count_.sum() == 10 and len(predicted(cli, "model", "a.csv")) == 6


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("learn model feb.csv absent.csv", "absent.csv does not exist"),
        ("learn model feb.csv --head slda", "head was ridge, now slda"),
        ("learn model feb.csv --label team", "has no column 'team'"),
        ("learn other feb.csv", "give --label"),
        ("learn other feb.csv --label y --set data.ignor=[z]", "nearest is 'data.ignore'"),
        ("learn other feb.csv --label y --set ranpac.width=10,20", "takes one value"),
        ("predict model new.csv --set class_weight=even", "must be balanced or none"),
        ("learn other feb.csv --label x", "holds measurements"),
        ("learn jan.csv feb.csv --label y", "jan.csv is a file"),
        ("forget model new.csv", "example 1 was never learned"),
        ("edit model", "needs --rename"),
        ("edit model --rename a", "takes OLD=NEW"),
        ("edit model --rename a=c --drop bb", "no class 'bb'"),
        ("predict model new.csv --decline 5", "between 0 and 1"),
        ("predict model new.csv --keep ticket", "no column 'ticket'"),
        ("evaluate model new.csv --report jan.csv", "ends in .html"),
        ("report model model", "takes no other folder"),
        ("history other", "holds no classifier"),
        ("--method sgd --data jan.csv --label y --out model", "holds a classifier"),
    ],
)
def test_a_mistake_gets_one_message_and_changes_nothing(cli, model, command, message):
    before = snapshot(".")
    status, output, errors = cli(*command.split())
    assert (status, output, len(errors.splitlines())) == (2, "", 1) and message in errors
    assert snapshot(".") == before and not Path("other").exists()


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("command", ["learn model feb.csv", "forget model some.csv"])
def test_a_change_that_fails_at_any_write_leaves_the_folder_as_it_was(cli, model, monkeypatch, failure, command):
    saved(JAN[:5], "some.csv")
    before = snapshot(model)
    sync = os.fsync
    for allowed in range(9):
        writes = iter(range(allowed + 1))

        def failing(file, writes=writes, allowed=allowed):
            if stat.S_ISREG(os.fstat(file).st_mode) and next(writes) == allowed:
                raise failure
            sync(file)

        monkeypatch.setattr(os, "fsync", failing)
        if (status := cli(*command.split())[0]) == 0:
            break
        assert status == (1 if isinstance(failure, OSError) else 130) and snapshot(model) == before
    assert allowed >= 2 and snapshot(model) != before


def test_a_change_by_another_process_in_the_meantime_is_kept(cli, model, monkeypatch):
    acquire = filelock.BaseFileLock.acquire

    def overtaken(*arguments, **options):
        monkeypatch.setattr(filelock.BaseFileLock, "acquire", acquire)
        Classifier.load(model).partial_fit(*xy(NEW)).save(model)
        return acquire(*arguments, **options)

    monkeypatch.setattr(filelock.BaseFileLock, "acquire", overtaken)
    assert "holds 440 example(s)" in done(cli, "learn", model, "feb.csv")


@pytest.mark.slow
def test_processes_that_learn_at_once_or_are_killed_lose_nothing(model):
    kill = "import os, runpy; os.fsync = lambda _: os.kill(os.getpid(), 9); runpy.run_path(%r, run_name='__main__')"
    assert python("-c", kill % COMMAND[1], "learn", model, "new.csv").returncode == -9
    learners = [subprocess.Popen([*COMMAND, "learn", model, saved(FEB[n::3], f"{n}.csv")]) for n in range(3)]
    assert [learner.wait() for learner in learners] == [0] * 3
    assert Classifier.load(model).class_count_.sum() == 290 and len([*Path(model, "versions").iterdir()]) == 4


def test_damage_and_newer_formats_are_named(cli, model):
    done(cli, "learn", model, "feb.csv")
    index = Path(model, "cl_jax.json")
    latest = Path(model, "versions", json.loads(index.read_text())["history"][-1]["file"])
    content = bytearray(latest.read_bytes())
    content[len(content) // 2] ^= 1
    latest.write_bytes(content)
    assert "is missing or damaged" in cli("predict", model, "new.csv")[2]
    assert cli("undo", model)[0] == cli("predict", model, "new.csv")[0] == 0
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    assert "has format 99" in cli("learn", model, "feb.csv")[2]


def test_a_tables_commands_import_no_slow_library(model):
    commands = ["learn model feb.csv", "predict model new.csv", "evaluate model new.csv", "forget model feb.csv"]
    commands += ["edit model --rename a=first", "history model", "undo model"]
    check = "import sys; from cl_jax.cli.main import execute; "
    check += "assert not any(execute(line.split()) for line in sys.argv[1:]); "
    check += "assert not {'jax', 'sklearn', 'matplotlib'} & sys.modules.keys()"
    finished = python("-c", check, *commands)
    assert finished.returncode == 0, finished.stderr


def test_the_main_command_leaves_a_classifier_that_has_every_row(cli):
    begin = ["--method", "slda", "--label", "y", "--out", "run", "--data", "jan.csv"]
    assert "160 training, 0 validation and 40 test" in cli(*begin)[2]
    (run,) = results_in("run")["runs"]
    assert run["average_accuracy"] > 0.9 and run["forgetting_ratio"] == [0] and not Path("run/references").exists()
    assert Classifier.load("run").class_count_.sum() == 200 and len(predicted(cli, "run", "new.csv")) == 150
    done(cli, "edit", "run", "--rename", "a=first")
    before = snapshot("run")
    assert cli("--config", "run/settings.toml", "--out", "run")[::2] == (0, "") and snapshot("run") == before
    done(cli, *begin, "feb.csv")
    assert len(results_in("run")["runs"][0]["accuracy"]) == 2
    saved(NEW, "feb.csv")
    assert "the content of feb.csv has changed" in cli(*begin, "feb.csv")[2]
    Path("feb.csv").unlink()
    assert "only the new ones are tested" in cli(*begin, "feb.csv", "new.csv")[2]
    served = cl_jax.load("run")
    model = Classifier.load("run")
    assert model.class_count_.sum() == 440 and served.class_names() == model.classes_.tolist()
    assert_allclose(served(NEW).probabilities, model.predict_proba(NEW), atol=1e-4)
    assert_allclose(served.novelty(NEW), model.novelty(NEW), atol=1e-3)


@pytest.mark.parametrize("head", ["ridge", "fecam"])
def test_an_exported_table_takes_the_raw_values(cli, head):
    onnxruntime = pytest.importorskip("onnxruntime")
    frame = JAN.assign(
        time=1.7e9 + 60 * JAN.x, z=JAN.z.mask(JAN.z > 1), kind=np.resize(["iPhone", "Straße", None], 200)
    )
    done(cli, "learn", "model", saved(frame, "jan.csv"), "--label", "y", "--head", head, "--class-weight", "balanced")
    if head == "ridge":
        done(cli, "export", "model", "model.onnx")
    else:
        Classifier.load("model").export("model.onnx")
    session = onnxruntime.InferenceSession("model.onnx")
    columns = {key: json.loads(session.get_modelmeta().custom_metadata_map[key]) for key in ("features", "categories")}
    inputs = {
        "features": frame[columns["features"]].to_numpy(),
        "categories": frame[["kind"]].fillna("").to_numpy(object),
    }
    assert_allclose(session.run(None, inputs)[0], Classifier.load("model").predict_proba(frame), atol=2e-4)


OLD = {
    "table-slda": ("feb.csv", "mar.csv"),
    "texts-fecam": ("texts.csv", "more-texts.csv"),
    "vectors-ranpac": ("vectors.npz", None),
    "pictures-ncm": ("pictures.npz", None),
}


@pytest.mark.parametrize("name", OLD)
def test_a_folder_of_the_last_release_predicts_the_same_and_goes_on(cli, name):
    if name.startswith("texts"):
        pytest.importorskip("tokenizers")
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-2", ".", dirs_exist_ok=True)
    (learned, later) = OLD[name]
    expected = pd.read_csv(f"predicted/{name}.csv", dtype={"class": str})
    first = Classifier.load(name).classes_[0]
    done(cli, "edit", name, "--rename", f"{first}={first}")
    rows = pd.DataFrame(predicted(cli, name, "pictures.npy" if name.startswith("pic") else learned, "--unknown"))
    assert_allclose(rows.confidence.astype(float), expected.confidence, atol=2e-3)
    assert (rows.best_guess == expected["class"])[expected["class"].notna()].all()
    assert "learned as an experiment" in cli("learn", name, learned)[2]
    assert "stored by an earlier release" in cli("forget", name, learned)[2]
    if later:
        done(cli, "learn", name, later)
        assert json.loads(done(cli, "evaluate", name, later, "--json"))["accuracy"] > 0.6
        done(cli, "forget", name, later)
        assert (pd.DataFrame(predicted(cli, name, learned))["class"] == rows.best_guess).mean() > 0.9


def test_a_stored_classifier_still_opens(cli):
    shutil.copytree(ROOT / "tests" / "fixtures" / "format-3", ".", dirs_exist_ok=True)
    for name in ("table", "vectors"):
        source = "table.csv" if name == "table" else "vectors.npz"
        expected = pd.read_csv(f"predicted/{name}.csv")
        assert_allclose(
            pd.DataFrame(predicted(cli, name, source)).confidence.astype(float), expected.confidence, atol=2e-4
        )
        assert "learned 0 example(s)" in done(cli, "learn", name, source)
        assert "holds 0 example(s)" in done(cli, "forget", name, source)
