"""The manual's example programs."""

import pytest

from tests.helpers import (
    ROOT,
    Trained,
    make_job,
)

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
    free, held = (
        Trained(make_job("sgd", strategies=[names["MAS"](strength)], tasks=3)).accuracy for strength in (0.0, 1e6)
    )
    assert held[2][0] > held[0][0] - 0.01 > free[2][0]
