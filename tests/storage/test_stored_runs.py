"""A stored run opens in every later release, and survives damage."""

import errno
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cl_jax
from tests.helpers import ROOT, after_each_save, checkpoint_record, edit_manifest, results_in, snapshot

# Written once by the first release, from the .npz files beside its runs. Never make it anew.
FORMAT_1 = ROOT / "tests" / "fixtures" / "format-1"
CONTINUE = ["--config", "run/settings.toml", "--out", "run"]
LATEST = Path("run/checkpoints/seed-0/2")


@pytest.fixture(autouse=True)
def stored(own_folder):
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    return results_in("run")["runs"][0]


def test_format_1_opens_predicts_and_reports(cli, stored):
    assert cli(*CONTINUE)[::2] == (0, "note: er+ewc+si+xda had finished, so this command trained nothing for it\n")
    assert results_in("run")["runs"][0]["params_sha256"] == stored["params_sha256"]
    predict = cl_jax.load("run")
    arrays = np.load("first.npz")
    names = np.array(predict.class_names(0))[predict(arrays["x_test"], 0).probabilities.argmax(axis=1)]
    assert np.mean(names == arrays["y_test"]) == stored["accuracy"][1][0] > 0.9
    assert cli("report", "run")[0] == 0


def test_format_1_continues_without_its_training_files(cli, stored):
    Path("first.npz").unlink()
    assert cli(*CONTINUE, "--data", "first.npz", "second.npz", "third.npz")[0] == 0
    run = results_in("run")["runs"][0]
    assert [row[:2] for row in run["accuracy"][:2]] == stored["accuracy"]
    assert run["forgetting_ratio"][:2] == pytest.approx(stored["forgetting_ratio"], abs=1e-6)
    assert min(run["accuracy"][2]) > 0.8


def test_format_2_opens_predicts_and_continues(cli):
    shutil.copytree(FORMAT_1.with_name("format-2"), ".", dirs_exist_ok=True)
    stored = results_in("second-format")["runs"][0]
    arrays = np.load("first.npz")
    predict = cl_jax.load("second-format")
    names = np.array(predict.class_names(0))[predict(arrays["x_test"], 0).probabilities.argmax(axis=1)]
    assert np.mean(names == arrays["y_test"]) == stored["accuracy"][1][0] > 0.8
    Path("first.npz").unlink()
    again = ["--config", "second-format/settings.toml", "--out", "second-format"]
    assert cli(*again, "--data", "first.npz", "second.npz", "third.npz")[0] == 0
    assert [row[:2] for row in results_in("second-format")["runs"][0]["accuracy"][:2]] == stored["accuracy"]


PREDICTED_ON = {
    "table-slda": "feb.csv",
    "table-er": "feb.csv",
    "texts-fecam": "texts.csv",
    "pictures-ncm": "pictures.npy",
    "vectors-ranpac": "vectors.npz",
    "vectors-by-task": "vectors.npz --task 1",
}


@pytest.mark.parametrize("name", PREDICTED_ON)
def test_format_2_predicts_as_its_release_did_and_knows_its_sources(cli, name):
    if name.startswith("texts"):
        pytest.importorskip("tokenizers")
    shutil.copytree(FORMAT_1.with_name("format-2"), ".", dirs_exist_ok=True)
    status, output, errors = cli("predict", name, *PREDICTED_ON[name].split(), "--unknown")
    assert status == 0, errors
    expected = pd.read_csv(f"predicted/{name}.csv")
    accuracy = results_in(name)["runs"][0]["accuracy"]
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(output))[expected.columns], expected, rtol=1e-3, atol=2e-3)
    assert cli("--config", f"{name}/settings.toml", "--out", name)[0] == 0
    assert results_in(name)["runs"][0]["accuracy"] == accuracy


def test_a_format_2_table_goes_on_and_still_notices_a_changed_source(cli):
    shutil.copytree(FORMAT_1.with_name("format-2"), ".", dirs_exist_ok=True)
    assert cli("learn", "table-er", "feb.csv")[0] == 0 and Path("table-er/cl_jax.json").exists()
    again = ["--config", "table-er/settings.toml", "--out", "table-er"]
    assert cli(*again)[0] == 0
    pd.read_csv("jan.csv").eval("amount = amount + 50").to_csv("jan.csv", index=False)
    assert "the content of jan.csv has changed" in cli(*again)[2]


@pytest.mark.slow
def test_a_format_2_sweep_over_two_methods_keeps_the_numbers_of_its_candidates(cli):
    """The folder holds what its release had written before the first checkpoint. That put ewc's settings first."""
    shutil.copytree(FORMAT_1.with_name("format-2-sweep"), "sweep")
    released = [{"ewc.strength": strength, "er.capacity": capacity} for strength in (1, 10) for capacity in (4, 8)]
    again = ["--config", "sweep/settings.toml", "--out", "sweep", "--data", "first.npz"]
    for later in ([], ["second.npz"], ["second.npz"]):  # Adding a task writes the manifest in today's format.
        assert cli(*again, *later)[0] == 0
        assert [candidate["settings"] for candidate in results_in("sweep")["sweep"]] == released
    for number, settings in enumerate(released):
        stored = checkpoint_record(f"sweep/checkpoints/candidate-{number}/seed-0")["about"]["config"]
        assert settings.items() <= stored.items()


def zero_some_bytes(folder):
    for path in folder.glob("arrays/**/d/*"):
        content = path.read_bytes()
        middle = path.stat().st_size // 2
        path.write_bytes(content[:middle] + bytes(16) + content[middle + 16 :])


@pytest.mark.parametrize(
    "damage",
    [
        zero_some_bytes,
        lambda folder: (folder / "record" / "metadata").write_text("{"),
        lambda folder: shutil.rmtree(folder / "arrays"),
    ],
)
@pytest.mark.slow
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, stored, damage):
    damage(LATEST)
    status, _, errors = cli(*CONTINUE)
    assert status == 0 and "is damaged; falling back" in errors and errors.count("done") == 1
    assert results_in("run")["runs"][0]["average_accuracy"] == pytest.approx(stored["average_accuracy"], abs=0.05)
    assert sorted(path.name for path in LATEST.parent.iterdir()) == ["1", "3"]


def test_with_every_checkpoint_damaged_nothing_is_overwritten(cli):
    for record in Path("run").glob("checkpoints/*/*/record/metadata"):
        record.write_text("")
    before = snapshot("run")
    status, _, errors = cli(*CONTINUE)
    assert status == 2 and "every checkpoint" in errors and snapshot("run") == before


def test_damaged_results_are_written_again(cli, stored):
    Path("run/results.json").write_text('{"format": 1, "meth')
    assert cli(*CONTINUE)[0] == 0
    assert results_in("run")["runs"][0]["accuracy"] == stored["accuracy"]


@pytest.mark.parametrize("path", [Path("run/results.json"), Path("run/run.json"), LATEST / "record" / "metadata"])
def test_a_newer_format_is_refused(cli, path):
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    before = snapshot("run")
    status, _, errors = cli(*CONTINUE)
    assert status == 2 and "has format 99" in errors and snapshot("run") == before


def test_a_failed_write_leaves_the_old_files_whole(cli, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, "the disk is full")

    before = snapshot("run")
    monkeypatch.setattr("os.fsync", fail)
    status, _, errors = cli(*CONTINUE, "--data", "first.npz", "second.npz", "third.npz")
    assert status == 1 and "the disk is full" in errors and snapshot("run") == before


@pytest.mark.slow
def test_a_run_from_before_a_setting_existed_goes_on_without_it(cli):
    assert "balance_tail" not in Path("run/settings.toml").read_text()
    Path("started.toml").write_text(Path("run/settings.toml").read_text())
    longer = ["--config", "started.toml", "--out", "run", "--data", "first.npz", "second.npz", "third.npz"]
    assert "train.balance_tail was false, now true" in cli(*longer, "--set", "train.balance_tail=true")[2]
    assert [cli(*longer)[0] for _ in range(2)] == [0, 0]
    assert results_in("run")["config"]["train.balance_tail"] is False


@pytest.mark.parametrize("name", ["series", "pixels"])
@pytest.mark.slow
def test_format_1_predicts_as_it_was_trained_and_knows_its_source(cli, name):
    arrays = np.load(f"{name}.npz")
    predict = cl_jax.load(name)
    names = np.array(predict.class_names())[predict(arrays["x_test"]).probabilities.argmax(axis=1)]
    assert np.mean(names == arrays["y_test"]) == results_in(name)["runs"][0]["average_accuracy"] == 1
    assert cli("--config", f"{name}/settings.toml", "--out", name, "--data", f"{name}.npz", f"{name}.npz")[0] == 0


def test_format_1_serves_while_it_is_continued(cli, monkeypatch):
    x = np.load("first.npz")["x_test"]
    before = cl_jax.load("run")(x, 1).probabilities
    seen = []

    def predict(cursor):
        if cursor["task"] == 2 and cursor["epoch"] == 4:
            seen.append(cl_jax.load("run")(x, 1).probabilities)

    after_each_save(monkeypatch, predict)
    cli(*CONTINUE, "--data", "first.npz", "second.npz", "third.npz", "--checkpoint-every", "0")
    np.testing.assert_array_equal(seen[0], before)


@pytest.mark.parametrize("knows_what_was_given", [True, False])
@pytest.mark.slow
def test_a_run_keeps_its_defaults_and_its_folder_when_a_release_tunes_them_anew(cli, monkeypatch, knows_what_was_given):
    command = ["--method", "si", "--epochs", "1", "--reference", "none", "--set", "model.widths=[8]", "--tasks"]
    assert cli(*command, "1")[0] == 0
    (folder,) = Path("runs").iterdir()
    began = results_in(folder)["config"]["si.strength"]
    if not knows_what_was_given:
        edit_manifest(folder, given={})  # So a migration leaves what was not recorded.
    monkeypatch.setattr(
        "cl_jax.experiment.defaults._tuned", lambda: {"permuted_digits": {"task": {"si": {"si.strength": 77.0}}}}
    )
    assert cli(*command, "2")[0] == 0 and list(Path("runs").iterdir()) == [folder]
    assert results_in(folder)["config"]["si.strength"] == began != 77 and results_in(folder)["config"]["tasks"] == 2
    assert cli(*command, "1", "--out", "new")[0] == 0 and results_in("new")["config"]["si.strength"] == 77


def test_a_setting_that_was_given_must_be_given_again(cli):
    command = ["--method", "si", "--epochs", "1", "--reference", "none", "--tasks", "1", "--out", "given", "--set"]
    assert cli(*command, "model.widths=[8]", "si.strength=5")[0] == 0
    assert "si.strength was 5" in cli(*command, "model.widths=[8]")[2]
