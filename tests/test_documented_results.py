import json
import os
import subprocess

import pytest

from cl_jax.methods.names import parts_of
from cl_jax.experiment.request.defaults import tuned_settings
from tests.helpers import COMMAND, ROOT, results_in

RESULTS = ROOT / "experiments" / "results"


def cells(name):
    return json.loads((RESULTS / f"{name}.json").read_text())["cells"]


@pytest.mark.slow
def test_the_default_run_gives_the_documented_figure():
    (documented,) = cells("methods_all")["digits/ewc_xda"]["average_accuracy"]
    assert f"| ewc_xda | {100 * documented:.1f} |" in (ROOT / "docs" / "results" / "digits.md").read_text()
    command = [*COMMAND, "--method", "ewc_xda", "--reference", "none", "--out", "run"]
    subprocess.run(command, env=os.environ | {"XLA_FLAGS": ""}, check=True, capture_output=True, timeout=400)
    # Another processor or JAX rounds differently, and ten tasks amplify that.
    assert results_in("run")["runs"][0]["average_accuracy"] == pytest.approx(documented, abs=0.015)


@pytest.mark.parametrize("benchmark", [path.stem.removeprefix("tuning_") for path in sorted(RESULTS.glob("tuning_*"))])
def test_the_shipped_defaults_are_those_that_validated_best(benchmark):
    for name, cell in cells(f"tuning_{benchmark}").items():
        scenario, method = name.split("/")
        best = max(zip(cell["values"], cell["validation_accuracy"], strict=True), key=lambda pair: pair[1] or 0)[0]
        assert scenario == "baseline" or tuned_settings(benchmark, scenario, parts_of(method)) == {
            cell["setting"]: best
        }
