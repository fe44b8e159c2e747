"""The manual's example programs."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT, python, small_run

FOLDER = ROOT / "docs" / "examples"
TRANSFORMER = FOLDER / "pretrained_transformer.py"
ON_SEVERAL_DEVICES = [FOLDER / "pmap_loop.py", FOLDER / "sharded_jit.py"]
EXAMPLES = sorted(set(FOLDER.glob("*.py")) - {TRANSFORMER, *ON_SEVERAL_DEVICES})


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_runs_and_learns(example, capsys):
    exec(compile(example.read_text(), example, "exec"), {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


@pytest.mark.parametrize("example", ON_SEVERAL_DEVICES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_learns_on_two_devices(example):
    assert float(python(example, devices=2, check=True).stdout.split()[-1]) > 0.8


@pytest.mark.slow
def test_the_pretrained_transformer_is_killed_resumes_and_keeps_its_first_skill():
    whole = python(TRANSFORMER, devices=2, check=True).stdout.splitlines()
    accuracies = [float(line.split()[-1]) for line in whole[-3:]]
    assert accuracies[-1] > 0.8 and min(accuracies) > 0.6

    shutil.rmtree("checkpoints")
    flags = f"{os.environ['XLA_FLAGS']} --xla_force_host_platform_device_count=2"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "XLA_FLAGS": flags}
    with subprocess.Popen([sys.executable, TRANSFORMER], env=environment, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("task 2, epoch 3"))
        process.kill()
    resumed = python(TRANSFORMER, devices=2, check=True).stdout.splitlines()
    assert 3 < len(resumed) < len(whole) and resumed == whole[-len(resumed) :]


def test_the_example_method_holds_the_first_task():
    source = (ROOT / "docs" / "examples" / "new_method.py").read_text()
    names = {}
    exec(source.partition("\noptions =")[0], names)
    free = small_run("sgd", strategies=[names["MAS"](0.0)], tasks=3)["accuracy"]
    held = small_run("sgd", strategies=[names["MAS"](1e6)], tasks=3)["accuracy"]
    assert held[2][0] > held[0][0] - 0.01 > free[2][0]
