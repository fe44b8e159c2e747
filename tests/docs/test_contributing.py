"""The walk-through for a new method works, in a copy of the checkout."""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.helpers import blocks
from tests.helpers import ROOT


@pytest.mark.slow
def test_one_file_and_one_line_give_a_method_that_the_command_and_the_battery_find():
    for folder in ("cl_jax", "tests"):
        shutil.copytree(ROOT / folder, folder, ignore=shutil.ignore_patterns("fixtures"))
    for file in ("run.py", "pyproject.toml"):
        shutil.copy(ROOT / file, file)
    (anchor,) = (code for *_, code in blocks("docs/api.md") if "class Anchor" in code)
    Path("cl_jax/methods/regularization/anchor.py").write_text(anchor)
    programs = {"python": [sys.executable], "pytest": [sys.executable, "-m", "pytest"]}
    outputs = []
    for _, file, code in blocks("CONTRIBUTING.md"):
        if file:
            with Path(file).open("a") as source:
                source.write(code)
        else:
            program, *arguments = shlex.split(code)
            done = subprocess.run([*programs[program], *arguments], capture_output=True, text=True, timeout=400)
            assert done.returncode == 0, done.stdout + done.stderr
            outputs.append(done.stdout)
    experiment, battery = outputs
    assert "anchor.strength=1" in experiment and " passed" in battery
