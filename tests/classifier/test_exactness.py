"""After any sequence of changes, it is the model that one fit on the remaining data gives."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from joblib import Parallel, delayed
from numpy.testing import assert_allclose
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from cl_jax import Classifier, InputError
from tests.classifier.helpers import normals, xy
from tests.helpers import digits

RANDOM = np.random.default_rng(0)
COUNT = 60
TRUTH = np.arange(COUNT) % 4
VECTORS = RANDOM.normal(size=(COUNT, 6)) + 2 * np.eye(6)[TRUTH]
TABLE = pd.DataFrame(
    {
        "x": VECTORS[:, 0] * 100,
        "gaps": np.where(RANDOM.random(COUNT) < 0.5, np.nan, VECTORS[:, 1]),
        "kind": [f"k{n}" for n in RANDOM.integers(0, 5, COUNT) + TRUTH],
    }
)
WORDS = ["the", "apple", "pear", "plum", "saw", "drill", "axe", "owl", "wren", "gull"]
TEXTS = np.array(list(dict.fromkeys(" ".join(RANDOM.choice(WORDS, 6)) for _ in range(2 * COUNT))), object)
FIXED = {"temperature": 2.0, "settings": {"slda.shrinkages": [0.1], "fecam.shrinkages": [1.0]}}
KINDS = {
    "vectors": (VECTORS, {}),
    "embeddings": (np.tile(VECTORS, 50), {}),
    "texts": (TEXTS[:COUNT], {"backbone": "bert"}),
    "table": (TABLE, {}),
    "slda on a table": (TABLE, {"head": "slda"} | FIXED),
    "fecam": (VECTORS, {"head": "fecam"} | FIXED),
    "ncm": (VECTORS, {"head": "ncm", "temperature": 0.2}),
    "ranpac": (TABLE, {"head": "ranpac", "temperature": 0.2, "settings": {"ranpac.width": 50, "ranpac.ridges": [1]}}),
}
NAMES = st.sampled_from("abcdef")
ROWS = st.lists(st.integers(0, COUNT - 1), min_size=1, max_size=25, unique=True)
STEPS = st.one_of(
    st.tuples(st.sampled_from(["learn", "learn", "forget", "merge"]), ROWS),
    st.tuples(st.just("rename"), st.dictionaries(NAMES, NAMES, min_size=1, max_size=2)),
    st.tuples(st.sampled_from(["save", "pickle"]), st.none()),
)

pytestmark = pytest.mark.usefixtures("few_waves")


def rows_of(x, rows):
    return x.iloc[rows] if isinstance(x, pd.DataFrame) else x[rows]


@pytest.mark.parametrize("kind", KINDS)
def test_any_sequence_of_changes_gives_one_fit_on_what_remains(kind, request):
    x, options = KINDS[kind]
    if kind == "texts":
        request.getfixturevalue("tiny").write_bert()
    # A table's scales are drawn from the data, so they are held fixed. One full row is never forgotten.
    is_table = isinstance(x, pd.DataFrame)
    anchor = int(np.flatnonzero(TABLE.gaps.notna())[0])
    begin = Classifier(**options).fit(x, TRUTH).shard if is_table else lambda: Classifier(**options)

    @settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(st.lists(STEPS, min_size=4, max_size=10))
    def check(steps):
        model = begin().partial_fit(rows_of(x, [anchor]), ["a"])
        remaining = {anchor: "a"}
        for action, argument in steps:
            if action in ("learn", "merge") and (rows := [row for row in argument if row not in remaining]):
                labels = ["abcd"[TRUTH[row]] for row in rows]
                other = model if action == "learn" else begin()
                other.partial_fit(rows_of(x, rows), labels)
                model = model if action == "learn" else model.merge(other)
                remaining |= zip(rows, labels, strict=True)
            elif action == "forget" and (rows := [row for row in argument if row in remaining and row != anchor]):
                model.forget(rows_of(x, rows), [remaining.pop(row) for row in rows])
            elif action == "rename":
                names = {old: new for old, new in argument.items() if old in remaining.values()}
                model.rename(names)
                remaining = {row: names.get(label, label) for row, label in remaining.items()}
            elif action == "save":
                model.save("model")
                model = Classifier.load("model")
            elif action == "pickle":
                model = pickle.loads(pickle.dumps(model))
            model.predict(rows_of(x, [0]))
        once = begin().partial_fit(rows_of(x, [*remaining]), [*remaining.values()])
        assert model.classes_.tolist() == sorted({*remaining.values()})
        assert_allclose(model.predict_proba(x), once.predict_proba(x), atol=1e-4 if kind == "texts" else 1e-7)

    check()


@pytest.mark.parametrize("head", ["ridge", "slda"])
def test_a_table_that_grew_and_forgot_is_the_one_from_before(head):
    first = normals(80, 0, 3)
    later = normals(40, 6, 9, 12, seed=1).assign(new=1.5, shop="north")
    model = Classifier(head=head, **FIXED).fit(*xy(first))
    before = model.predict_proba(first)
    model.partial_fit(*xy(later)).forget(*xy(later.iloc[::-1, ::-1]))
    assert_allclose(model.predict_proba(first), before, atol=1e-9)
    assert "north" not in str(pickle.dumps(model))


def test_slda_is_linear_discriminant_analysis_with_the_classes_frequencies():
    x = digits()[0].reshape(-1, 64)[:600] * 1.0
    y = digits()[1][:600].clip(max=5)
    theirs = LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.1).fit(x, y)
    ours = Classifier(head="slda", temperature=1, settings={"slda.shrinkages": [0.1]}).fit(x, y)
    assert_allclose(ours.predict_proba(x), theirs.predict_proba(x), atol=1e-8)


@pytest.mark.parametrize("head", ["ridge", "ncm"])
def test_a_dropped_class_is_never_predicted_and_forgetting_removes_the_rest(head):
    options = {"head": head, "temperature": 0.5}
    kept = TRUTH != 2
    model = Classifier(**options).fit(VECTORS, TRUTH).drop([2])
    without = Classifier(**options).fit(VECTORS[kept], TRUTH[kept])
    assert model.classes_.tolist() == [0, 1, 3] and 2 not in model.predict(VECTORS)
    if head == "ridge":
        model.partial_fit(VECTORS[:1] + 1, [2]).forget(VECTORS[:1] + 1, [2])
        assert 2 not in model.classes_, "a new class of that name does not bring the old rows back"
        model.forget(VECTORS[~kept], TRUTH[~kept])
    assert_allclose(model.predict_proba(VECTORS), without.predict_proba(VECTORS), atol=1e-8)


def test_shards_from_other_processes_merge_and_unshared_scales_are_refused():
    frame = normals(300, 0, 3, 6).sort_values("y")
    template = Classifier().fit(*xy(frame.sample(50, random_state=0)))
    parts = [frame[start : start + 100] for start in (0, 100, 200)]
    workers = Parallel(2, max_nbytes=1000)  # The sums arrive as read-only memory maps, as they do at their full size.
    first, *others = workers(delayed(template.shard().partial_fit)(*xy(part)) for part in parts)
    for other in others:
        first.merge(other)
    assert_allclose(
        first.predict_proba(frame), template.shard().partial_fit(*xy(frame)).predict_proba(frame), atol=1e-8
    )
    with pytest.raises(InputError, match=r"scaled the column '[xz]' differently"):
        first.merge(Classifier().fit(*xy(parts[0])))
    with pytest.raises(InputError, match="the same 100 example"):
        first.merge(others[0])


def test_a_text_that_two_shards_have_counts_once(tiny):
    tiny.write_bert()
    labels = np.array([*"abcd"])[TRUTH]
    one, other = (Classifier("bert").fit(TEXTS[rows], labels[rows]) for rows in (slice(40), slice(30, COUNT)))
    whole = Classifier("bert").fit(TEXTS[:COUNT], labels)
    assert_allclose(one.merge(other).predict_proba(TEXTS), whole.predict_proba(TEXTS), atol=1e-4)
