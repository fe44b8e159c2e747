"""The figures in the manual, and the shipped defaults, are those that the experiments stored."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.docs.helpers import setup_commands
from tests.helpers import COMMAND, ROOT, results_in, shipped_defaults

RESULTS = ROOT / "experiments" / "results"


def cells(name):
    return json.loads((RESULTS / f"{name}.json").read_text())["cells"]


@pytest.mark.slow
def test_the_readmes_first_experiment_gives_the_documented_figure():
    (documented,) = cells("methods_all")["digits/ewc_xda"]["average_accuracy"]
    assert f"| ewc_xda | {100 * documented:.1f} |" in (ROOT / "docs" / "results" / "digits.md").read_text()
    python, script, *arguments = setup_commands()[0][-1]
    assert (python, script) == (".venv/bin/python", "run.py")
    output = subprocess.check_output([*COMMAND, *arguments], env=os.environ | {"XLA_FLAGS": ""}, text=True, timeout=900)
    (folder,) = Path("runs").iterdir()
    assert "test accuracy" in output and "forgetting ratio" in output and (folder / "accuracy.png").exists()
    # Another processor rounds differently, and long training amplifies that.
    assert results_in(folder)["runs"][0]["average_accuracy"] == pytest.approx(documented, abs=0.015)


@pytest.mark.parametrize("name", [name for name in cells("classifier") if "logistic" in cells("classifier")[name]])
def test_the_classifiers_page_gives_the_stored_accuracies(name):
    cell = cells("classifier")[name]
    page = (ROOT / "docs" / "results" / "classifier.md").read_text()
    assert f"| {100 * cell['accuracy']:.1f} | {100 * cell['logistic']:.1f} |" in page


@pytest.mark.parametrize("benchmark", [path.stem.removeprefix("tuning_") for path in sorted(RESULTS.glob("tuning_*"))])
def test_the_shipped_defaults_are_those_that_validated_best(benchmark):
    for name, cell in cells(f"tuning_{benchmark}").items():
        scenario, method = name.split("/")
        best = max(zip(cell["values"], cell["validation_accuracy"], strict=True), key=lambda pair: pair[1] or 0)[0]
        assert scenario == "baseline" or shipped_defaults(benchmark, scenario, method) == {cell["setting"]: best}


def test_the_page_on_plasticity_gives_the_stored_online_accuracies():
    late = {}
    page = (ROOT / "docs" / "results" / "plasticity.md").read_text()
    for name, cell in cells("plasticity").items():
        late.setdefault(name.rpartition("/")[0], []).append(100 * cell["late"])
    for method, values in late.items():
        assert method.startswith("tuning") or f"| {sum(values) / len(values):.1f}" in page, method
