"""The tasks of the benchmarks, and the protocol files, as a run reports them."""

import tempfile

import pytest

import cl_jax
from tests.data.test_benchmark_readers import server, write_cifar, write_mnist  # noqa: F401
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("server")


def tasks_of(**flags):
    return cl_jax.run("ncm", data_dir="data", reference="none", out=tempfile.mkdtemp(dir="."), **flags)["runs"][0][
        "tasks"
    ]


@pytest.mark.slow
def test_the_thesis_tasks_in_natural_explicit_and_random_order():
    write_cifar("data")
    natural = tasks_of(benchmark="cifar", class_order="natural")
    classes = [task["classes"] for task in natural]
    assert [len(names) for names in classes] == [2] * 5 + [20] * 5
    assert classes[2] == ["cifar10_4", "cifar10_5"] and classes[8][0] == "cifar100_60"
    assert (natural[0]["n_train"], natural[0]["n_valid"]) == (270, 30)
    ordered = tasks_of(benchmark="cifar", class_order="natural", task_order=[2, 8])
    assert [task["classes"] for task in ordered] == [classes[2], classes[8]]
    first, second = ([task["classes"] for task in tasks_of(benchmark="cifar", seeds=[seed])] for seed in (0, 1))
    assert len({name for names in first for name in names}) == 110
    assert list(map(len, first)) != list(map(len, second))


@pytest.mark.parametrize(("scenario", "outputs"), [("task", [0, 1]), ("domain", [0, 1]), ("class", [4, 5])])
def test_scenarios_assign_outputs(scenario, outputs):
    task = tasks_of(benchmark="split_digits", class_order="natural", scenario=scenario, tasks=3)[2]
    assert (task["classes"], task["outputs"]) == (["4", "5"], outputs)


@pytest.mark.parametrize(
    "path", sorted((ROOT / "experiments" / "protocols").glob("*.toml")), ids=lambda path: path.stem
)
def test_each_protocol_file_is_valid_up_to_its_missing_data(cli, path):
    without_download = ["--backbone", "patches", "--set", "backbone.rank=0"] if "ranpac" in path.stem else []
    status, _, errors = cli("--config", path, "--data-dir", "data", "--dry-run", *without_download)
    assert status == 2 and ("MNIST" if path.stem == "plasticity" else "cifar") in errors and "into data" in errors
