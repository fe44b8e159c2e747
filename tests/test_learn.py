"""Adding data to a run with nothing else repeated."""

import numpy as np
import pytest

from cl_jax.engine.session import Session
from tests.helpers import digit_arrays, results_in, snapshot

BEGIN = ["--method", "slda", "--scenario", "class", "--reference", "none", "--data", "new.npz", "--out", "run"]


def test_it_adds_a_source_under_a_used_name_resumes_and_prints_each_class(cli, monkeypatch):
    np.savez("new.npz", **digit_arrays([1, 8]))
    assert cli(*BEGIN)[0] == 0
    np.savez("new.npz", **digit_arrays([3]))

    def stop(self, serves=False):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched:
        patched.setattr(Session, "save", stop)
        assert cli("learn", "run", "new.npz")[0] == 130
    status, output, _ = cli("learn", "run", "new.npz")
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines()[3:6]}
    accuracy, counts = results_in("run")["runs"][0]["accuracy"], np.bincount(digit_arrays([1, 8])["y_test"])[[1, 8]]
    assert status == 0 and len(accuracy) == 2 and rows["3"] == ["-", f"{100 * accuracy[1][1]:.1f}"]
    for after in (0, 1):
        pooled = np.average([float(rows[name][after]) for name in "18"], weights=counts)
        assert pooled == pytest.approx(100 * accuracy[after][0], abs=0.06)

    before = snapshot("run")
    assert "holds the same examples as task 1" in cli("learn", "run", "new.npz")[2]
    assert "holds no finished run" in cli("learn", "elsewhere", "new.npz")[2]
    assert snapshot("run") == before
