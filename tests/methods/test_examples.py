"""The manual's example programs."""

import pytest

from tests.helpers import ROOT, small_run

EXAMPLES = sorted(ROOT.glob("docs/examples/*.py"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
@pytest.mark.slow
def test_example_runs_and_learns(example, capsys):
    exec(compile(example.read_text(), example, "exec"), {"__name__": "__main__"})
    assert float(capsys.readouterr().out.split()[-1]) > 0.8


def test_the_example_method_holds_the_first_task():
    source = (ROOT / "docs" / "examples" / "new_method.py").read_text()
    names = {}
    exec(source.partition("\noptions =")[0], names)
    free = small_run("sgd", strategies=[names["MAS"](0.0)], tasks=3)["accuracy"]
    held = small_run("sgd", strategies=[names["MAS"](1e6)], tasks=3)["accuracy"]
    assert held[2][0] > held[0][0] - 0.01 > free[2][0]
