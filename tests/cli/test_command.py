"""The main command and `list`, as a user types them."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import COMMAND, METHODS, QUICK, ROOT, python, results_in, snapshot

EWC = ["--method", "ewc", "--tasks", "2", *QUICK]
TRAINED_NOTHING = "note: ewc had finished, so this command trained nothing for it\n"


@pytest.mark.parametrize("arguments", [["--help"], ["predict", "--help"], ["reprot"], ["--epoch", "3"]])
def test_help_and_misspelt_commands_import_nothing_heavy(arguments):
    finished = python("-X", "importtime", COMMAND[1], *arguments)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "argparse" in imported and not {"jax", "numpy"} & imported


def test_list_names_everything(cli):
    words = set(cli("list")[1].split())
    manual = " ".join((ROOT / "docs" / page).read_text() for page in ("methods.md", "runs.md", "language.md"))
    documented = set(re.findall(r"`((?:train|model|data|backbone|generate|ewc|si|xda|er)\.[a-z_]+)[`=]", manual))
    assert len(documented) > 20 and words >= {*METHODS, "permuted_digits", "split_mnist", "cifar", *documented}
    assert "[400,400]" in cli("list", "split_mnist")[1]


def test_a_command_may_have_any_letter_case_and_training_needs_none(cli):
    assert cli("LIST") == cli("list")
    described = cli(*EWC, "--dry-run")
    assert described[0] == 0 and cli("Train", *EWC, "--dry-run") == described


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_only_bfloat16_is_called_slow_on_a_cpu(cli, precision):
    status, _, errors = cli(*EWC, "--set", f"model.precision={precision}")
    assert status == 0 and ("slower than float32" in errors) == (precision == "bfloat16")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--method ewc_xad", "the nearest is 'ewc_xda'"),
        ("--benchmark split_minst", "the nearest is 'split_mnist'"),
        ("--set ewc.strenght=1", "the nearest is 'ewc.strength'"),
        ("--set learning_rate=1", "the nearest is 'train.learning_rate'"),
        ("--set ewc.strength=-1", "ewc.strength must be a number in [0, 1e30]"),
        ("--set ewc.strength=nan", "must be a number"),
        ("--set ewc.strength=1,000", "ambiguous"),
        ("--set ewc.strength", "KEY=VALUE"),
        ("--set si.strength=1", "no effect on ewc_xda"),
        ("--set train.batch_size=1.5", "whole number"),
        ("--set model.widths=[]", "at least one entry"),
        ("--set model.kind=alexnet", "images of 19x19 or more"),
        ("--set model.widths=[65536,65536]", "the limit is"),
        ("--set data.valid_share=0.1,0.2", "takes one value"),
        ("--tasks 0", "tasks must be"),
        ("--tasks 1000000000", "tasks must be"),
        ("--seeds 1 1", "each given once"),
        ("--benchmark split_digits --tasks 6", "only 5"),
        ("--benchmark split_digits --task-order 0 0", "each at most once"),
        ("--benchmark cifar --data photos", "not both"),
        ("--data nowhere.npz", "nowhere.npz does not exist"),
        ("--config nowhere.toml", "cannot read nowhere.toml"),
        ("--scenario class", "Use er, or si_cos_axda or si_sxda, which infer the task"),
        ("--method imm_mean --set imm.alphas=[1,2]", "each of the 10 tasks"),
        ("--devices 64", "there are 1 cpu"),
        ("--epoch 3", "unrecognized arguments"),
        ("history model --json", "unrecognized arguments: --json (see cl-jax history --help)"),
        ("learn model", "the following arguments are required: SRC"),
        ("reprot", "the nearest is 'report'"),
        ("report nowhere", "no results.json"),
        ("predict nowhere image.png", "no results.json"),
    ],
)
def test_bad_input_gets_one_message_and_changes_nothing(cli, arguments, message):
    status, output, errors = cli(*arguments.split())
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors
    assert not list(Path().iterdir())


def test_a_run_prints_stores_and_repeats_its_results(cli):
    status, output, _ = cli(*EWC, "--reference", "all", "--seeds", "0", "1", "--tensorboard")
    (folder,) = Path("runs").iterdir()
    results = results_in(folder)
    stored = snapshot(folder)
    run = results["runs"][0]
    assert status == 0 and all(word in output for word in ("after task", "average accuracy", "forgetting ratio", "±"))
    assert (results["format"], results["method"], results["config"]["ewc.online"]) == (1, "ewc", False)
    assert run["accuracy"][0][1] is None and run["average_accuracy"] == pytest.approx(np.mean(run["accuracy"][1]))
    assert sum(run["tasks"][0][f"n_{split}"] for split in ("train", "valid", "test")) == 1797
    accuracy, joint, chance = (np.array(run[key], float) for key in ("accuracy", "joint_accuracy", "random_accuracy"))
    assert run["forgetting_ratio"][1] == pytest.approx(
        np.mean((accuracy[1] - chance) / (joint[1] - chance)) - 1, abs=1e-6
    )
    assert run["forward_transfer"] == pytest.approx(run["accuracy_before"][1] - run["untrained_accuracy"][1], abs=1e-6)
    assert (folder / "accuracy.png").read_bytes().startswith(b"\x89PNG")
    assert b"valid_objective" in next(folder.glob("tensorboard/seed-1/events*")).read_bytes()

    for again in (
        ["--method", "ewc", "--tasks", 2, "--epochs", 3, "--set", "model.widths=[48,48]", "--seeds", 0, 1],
        ["--config", folder / "settings.toml", "--out", folder],
    ):
        assert cli(*again) == (0, output, TRAINED_NOTHING)
        assert snapshot(folder) == stored


def test_references_are_shared_only_between_runs_that_match(cli):
    def trains_references(out, *arguments):
        status, _, progress = cli("--tasks", "2", *QUICK, "--reference", "all", "--out", out, *arguments)
        assert status == 0
        return sum(map(int, re.findall(r"joint references seed \d+: (\d+) trained", progress)))

    assert trains_references("pair", "--method", "sgd", "ewc") == 2
    assert trains_references("joint", "--method", "joint") == 0
    assert results_in("pair/ewc")["runs"][0]["joint_accuracy"] == results_in("joint")["runs"][0]["accuracy"]
    assert trains_references("final", "--method", "sgd", "--reference", "final") == 0
    assert results_in("final")["runs"][0]["forgetting_ratio"][0] is None
    assert trains_references("seed", "--method", "sgd", "--seeds", "1") == 2
    assert trains_references("rate", "--method", "sgd", "--set", "train.learning_rate=0.1") == 2


def test_other_settings_for_the_same_folder_are_named_and_refused(cli):
    cli(*EWC, "--out", "run")
    stored = snapshot("run")
    for change, message in {
        "--set ewc.strength=7 train.patience=2": "train.patience was 5, now 2; ewc.strength was",
        "--seeds 1": "seeds was [0], now [1]",
        "--tasks 1": "a run of 2 tasks",
        "--task-order 1 0": "would change",
        "--benchmark split_digits": "benchmark was permuted_digits",
    }.items():
        status, _, errors = cli(*EWC, "--out", "run", *change.split())
        assert status == 2 and message in errors
        assert snapshot("run") == stored


def test_a_moved_run_continues_with_more_tasks(cli):
    cli(*EWC, "--out", "here")
    shutil.move("here", "there")
    assert cli(*EWC, "--out", "there", "--tasks", "3")[2].count("done") == 1
    cli(*EWC, "--out", "direct", "--tasks", "3")
    assert results_in("there")["runs"] == results_in("direct")["runs"]


def test_without_out_more_tasks_find_the_same_folder_and_fewer_get_their_own(cli):
    assert [cli(*EWC, "--tasks", tasks)[2].count("done") for tasks in (2, 3, 2)] == [2, 1, 2]
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("vectorize", ["off", "on"])
def test_a_sweep_shows_every_candidate_and_chooses_on_validation_data(cli, vectorize):
    sweep = [*EWC, "train.learning_rate=1e-5,0.1,1e9", "--out", "sweep", "--vectorize", vectorize]
    status, output, _ = cli(*sweep)
    results = results_in("sweep")
    assert status == 0 and "diverged" in output and "train.learning_rate=0.1  <- chosen" in output
    assert results["config"]["train.learning_rate"] == 0.1
    assert results["sweep"][1]["validation_accuracy"] == results["runs"][0]["validation_accuracy"]
    assert cli(*sweep) == (0, output, TRAINED_NOTHING)


def test_divergence_names_the_task_and_keeps_the_last_good_checkpoint(cli):
    status, _, errors = cli("--method", "lfl", "--tasks", "2", *QUICK, "lfl.strength=1e12", "--out", "run")
    assert status == 1 and "diverged in task 1" in errors and "lfl.strength (1e+12)" in errors
    (record,) = Path("run").glob("checkpoints/seed-0/*/record/metadata")
    assert json.loads(record.read_text())["cursor"]["task"] == 1
    assert not Path("run/results.json").exists()


def test_chance_is_over_all_the_classes_that_the_head_chooses_from(cli):
    job = ["--method", "er", "--benchmark", "split_digits", "--scenario", "class", "--tasks", "3", *QUICK]
    assert "no forgetting ratio" not in cli(*job, "data.classes_per_task=1", "--reference", "all", "--out", "run")[2]
    run = results_in("run")["runs"][0]
    sizes = np.array([task["n_train"] for task in run["tasks"]])
    assert run["random_accuracy"] == pytest.approx(sizes / sizes.sum())
    accuracy, joint, chance = (
        *(np.array(run[key][1][:2]) for key in ("accuracy", "joint_accuracy")),
        sizes[:2] / sizes[:2].sum(),
    )
    assert run["forgetting_ratio"][:2] == [
        None,
        pytest.approx(np.mean((accuracy - chance) / (joint - chance)) - 1, abs=1e-6),
    ]


def test_the_same_command_finds_the_folder_that_the_first_release_named(cli):
    cli(*EWC)
    assert [path.name for path in Path("runs").iterdir()] == ["ewc-permuted_digits-e1154595"]


def test_a_seed_at_chance_is_flagged(cli):
    assert "at chance: seed 0" in cli(*EWC, "train.learning_rate=1e-9")[1]
