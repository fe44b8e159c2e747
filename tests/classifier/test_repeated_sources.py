"""A source that repeats an earlier one adds only what is new or corrected. Equal rows in new data still count."""

import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from cl_jax import Classifier
from tests.classifier.helpers import done, normals, predicted, saved, xy

pytestmark = pytest.mark.usefixtures("few_waves")


def measurements(count, seed=0):
    return normals(count, 0, 1, seed=seed)


def answers(count, seed=0):
    """Two questions of yes or no, so that every row has many twins."""
    cells = np.random.default_rng(seed).choice(["no", "yes"], (count, 3), p=[0.7, 0.3])
    return pd.DataFrame(cells, columns=["owns", "rents", "y"]).replace({"y": {"no": "a", "yes": "b"}})


def learn(cli, frame):
    """Return the output, and the number of examples that the model then holds."""
    output = done(cli, "learn", "model", saved(frame, "export.csv"), "--label", "y")
    return output, int(re.search(r"holds ([\d,]+) example", output)[1].replace(",", ""))


EXPORTS = {
    "one more row": lambda frame: frame[:301],
    "many more rows": lambda frame: frame,
    "new rows first": lambda frame: pd.concat([frame[300:], frame[:300]]),
    "one more row, in another order": lambda frame: frame[:301].sample(frac=1, random_state=0),
    "a part": lambda frame: frame[:120],
}


@pytest.mark.parametrize("table", [measurements, answers])
@pytest.mark.parametrize("export", EXPORTS)
def test_an_export_adds_only_its_new_rows(cli, table, export):
    frame = table(400)
    again = EXPORTS[export](frame)
    learn(cli, frame[:300])
    assert learn(cli, again)[1] == max(len(again), 300)
    assert f"holds {max(300 - len(again), 0)} example(s)" in done(cli, "forget", "model", "export.csv")


@pytest.mark.parametrize("table", [measurements, answers])
def test_a_changed_label_is_a_correction(cli, table):
    frame = table(300)
    corrected = frame.copy()
    corrected.loc[frame.index[frame.y == "a"][40], "y"] = "b"
    learn(cli, frame)
    output, count = learn(cli, corrected)
    assert count == 300 and "1 moved from 'a' to 'b'" in output
    once = Classifier().fit(*xy(corrected))
    assert_allclose(Classifier.load("model").predict_proba(frame), once.predict_proba(frame), atol=1e-9)
    assert "1 moved from 'b' to 'a'" in learn(cli, frame)[0]


@pytest.mark.parametrize("table", [measurements, answers])
def test_a_growing_export_counts_each_row_once(cli, table):
    frame = table(400)
    assert [learn(cli, frame[:count])[1] for count in (40, 41, 200, 400)] == [40, 41, 200, 400]


def test_overlapping_exports_and_arrays_count_each_row_once(cli):
    frame = measurements(500)
    assert [learn(cli, frame[start : start + 300])[1] for start in (0, 200)] == [300, 500]
    x, y = (part.to_numpy() for part in xy(frame))
    model = Classifier().fit(x[:300], y[:300]).partial_fit(x[200:], y[200:])
    assert_allclose(model.predict_proba(x), Classifier().fit(x, y).predict_proba(x), atol=1e-7)


@pytest.mark.parametrize("order", [[], ["y", "owns", "rents"]], ids=["as they came", "sorted"])
def test_new_months_of_few_columns_count_in_full(cli, order):
    sizes = [300, 300, 301, 900, 20]
    counts = [learn(cli, answers(size, seed).sort_values(order))[1] for seed, size in enumerate(sizes)]
    assert counts == np.cumsum(sizes).tolist()


def test_an_export_with_a_further_column_teaches_that_column(cli):
    frame = normals(200, 0, 0).assign(clue=np.resize(["left", "right"], 200))
    learn(cli, frame.drop(columns="clue"))
    assert learn(cli, frame)[1] == 200
    assert Classifier.load("model").score(*xy(frame)) == 1


def test_a_text_with_conflicting_labels_gets_its_commonest(cli, tiny):
    tiny.write_bert()
    rows = [*[("the apple", "cancel")] * 9, ("the apple", "refund"), ("the saw", "refund"), ("the axe", "refund")]
    saved(pd.DataFrame(rows, columns=["body", "team"]), "texts.csv")
    output = done(cli, "learn", "model", "texts.csv", "--label", "team", "--text", "body", "--backbone", "bert")
    assert "1 conflict(s)" in output and "learned 3 example(s)" in output
    assert predicted(cli, "model", "texts.csv")[0]["class"] == "cancel"
    assert "holds 0 example(s)" in done(cli, "forget", "model", "texts.csv")
