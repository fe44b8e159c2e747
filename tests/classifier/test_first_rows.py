"""A table's first rows decide nothing for good, and what few rows hold is not stored."""

import json
import logging
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from cl_jax import Classifier, InputError
from tests.classifier.helpers import content_of, done, normals, predicted, saved, xy
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("few_waves")


def passengers(count, seed=0):
    """Names occur once. Tickets are numbers in the first five rows, and codes in a third of the others."""
    random = np.random.default_rng(seed)
    frame = normals(count, 0, 3, seed=seed)
    numbers = random.integers(10_000, 99_999, count)
    frame["ticket"] = [f"PC {n}" if row >= 5 and row % 3 == 0 else str(n) for row, n in enumerate(numbers)]
    frame["name"] = [f"Person{seed}x{row:04}" for row in range(count)]
    frame["port"] = random.choice(["Cobh", "Cherbourg", "Southampton"], count)
    return frame


def shops(count, values, seed=0):
    """The shop decides the label."""
    numbers = np.random.default_rng(seed).integers(0, values, count)
    return normals(count, 0, seed=seed).assign(shop=[f"shop{n}" for n in numbers], y=numbers % 2)


def in_steps(frame, cuts, **options):
    model = Classifier(**options)
    for rows in np.split(np.arange(len(frame)), cuts):
        model.partial_fit(*xy(frame.iloc[rows]))
    return model


def stored_numbers(folder):
    """Return every number that the folder's versions hold as text."""
    numbers = []
    for path in Path(folder).rglob("*.npz"):
        with np.load(path) as version:
            json.loads(version["facts"].tobytes(), parse_float=lambda text: numbers.append(float(text)))
    return np.array(numbers)


def test_no_name_is_stored_after_five_rows_and_then_the_rest(cli):
    frame = passengers(200)
    done(cli, "learn", "model", saved(frame[:5], "first.csv"), "--label", "y")
    output = done(cli, "learn", "model", saved(frame[5:], "rest.csv"))
    assert "holds 200 example(s)" in output
    assert b"person0x" not in content_of("model").lower()
    assert b"Cherbourg" in content_of("model")
    assert len(predicted(cli, "model", saved(frame.drop(columns=["name", "ticket"]), "new.csv"))) == 200
    assert "holds 0 example(s)" in done(cli, "forget", "model", saved(frame, "all.csv"))


@pytest.mark.slow
@pytest.mark.parametrize("begin", [["learn", "model"], ["--out", "model", "--method", "sgd", "--data"]])
def test_an_export_has_no_value_that_few_rows_hold(cli, begin):
    pytest.importorskip("onnx")
    comments = ["Bit the keeper", "Laid twice", "Laid twice", "NO SAMPLE", *["No sample"] * 30, *[""] * 66]
    done(cli, *begin, saved(normals(100, 0, 3).assign(comment=comments), "birds.csv"), "--label", "y")
    done(cli, "export", "model", "model/model.onnx")
    content = content_of("model")
    assert b"no sample" in Path("model/model.onnx").read_bytes()
    assert b"the keeper" not in content.lower()
    assert b"laid twice" not in content.lower()
    assert b"NO SAMPLE" not in content


def test_a_value_is_stored_only_while_three_rows_hold_it():
    frame = normals(60, 0, 3).assign(comment=["Bit the keeper"] * 4 + ["fine"] * 56)
    model = Classifier().fit(*xy(frame[4:]))
    unknown = frame[:1].assign(comment="never seen")

    def is_known():
        shutil.rmtree("model", ignore_errors=True)
        is_stored = b"the keeper" in content_of(model.save("model") and "model")
        assert is_stored != np.allclose(model.predict_proba(frame[:1]), model.predict_proba(unknown), atol=1e-12)
        return is_stored

    assert [model.partial_fit(*xy(frame[row : row + 1])) and is_known() for row in range(4)] == [0, 0, 1, 1]
    assert [model.forget(*xy(frame[row : row + 1])) and is_known() for row in (0, 3, 1, 2)] == [1, 0, 0, 0]
    assert_allclose(model.predict_proba(frame), Classifier().fit(*xy(frame[4:])).predict_proba(frame), atol=1e-9)


@pytest.mark.parametrize("cuts", [[12], range(12, 400, 12)], ids=["at once", "twelve at a time"])
@pytest.mark.parametrize("name", ["shop", "shop_id"])
def test_a_column_that_looked_like_names_is_used_once_its_values_repeat(cuts, name):
    frame, new = (shops(count, 30, seed).rename(columns={"shop": name}) for count, seed in [(1000, 0), (300, 1)])
    frame.loc[:11, name] = [f"shop{n}" for n in range(12)]
    frame.loc[:11, "y"] = np.arange(12) % 2
    assert in_steps(frame, cuts).score(*xy(new)) > 0.99


@pytest.mark.parametrize("cuts", [[5], [7], [5, 6, 7, 12, 40]])
def test_a_column_that_looked_like_numbers_may_hold_codes(cuts):
    assert in_steps(passengers(200), cuts).score(*xy(passengers(200, seed=1))) > 0.88


def test_a_typing_mistake_among_measurements_is_still_refused():
    frame = normals(10, 0, 3).astype({"x": object})
    frame.loc[7, "x"] = "hgih"
    with pytest.raises(InputError, match="'hgih' among the numbers"):
        in_steps(frame, [5])


@pytest.mark.parametrize("factor", [1e-6, 1e6])
def test_a_scale_from_few_rows_is_decided_again(factor):
    def stripes(seed):
        x = np.random.default_rng(seed).uniform(-3, 3, 600)
        return pd.DataFrame({"x": x, "y": np.floor(x) % 2 == 0})

    frame = stripes(0)
    frame.loc[:4, "x"] *= factor
    at_once = in_steps(frame, []).score(*xy(stripes(1)))
    assert at_once > 0.9
    assert in_steps(frame, [5]).score(*xy(stripes(1))) > at_once - 0.02


def test_a_remark_in_one_row_changes_no_prediction():
    frame = normals(60, 0, 3).assign(**{f"c{n}": normals(60, 0, seed=n + 1).x for n in range(6)})
    remarked = in_steps(frame.assign(remark=["checked", *[None] * 59]), [])
    assert_allclose(remarked.predict_proba(frame), in_steps(frame, []).predict_proba(frame), atol=1e-9)


def test_a_heads_tuning_on_five_rows_is_made_again():
    frame = normals(300, 0, 3)
    frame.loc[:4, "x"] = [0.0, 3.0, 0.001, 3.001, 3.002]
    frame.loc[:4, "z"] = 0.0
    late, once = (in_steps(frame, cuts, head="slda").predict_proba(frame) for cuts in ([5], []))
    assert np.abs(late - once).mean() < 0.02


def test_a_scale_stays_if_the_new_rows_lack_the_earlier_classes():
    first = normals(20, 0, 5)
    later = normals(400, 30, 60, seed=1).replace({"y": {"a": "c", "b": "d"}})
    assert in_steps(pd.concat([first, later]), [20]).score(*xy(normals(100, 0, 5, seed=2))) > 0.85


@pytest.mark.parametrize(("cuts", "kinds"), [([], {"data.categorical": ["shop"]}), ([2], {})])
def test_the_commonest_of_too_many_categories_are_kept(cuts, kinds):
    names = [f"a{n:04}" for n in range(1100)] * 3 + [f"z{n}" for n in range(20)] * 10
    frame = pd.DataFrame({"shop": names, "y": [int(name[1:]) % 2 for name in names]})
    model = in_steps(frame, cuts, settings=kinds)
    assert model.score(*xy(frame[-20:])) == 1


@pytest.mark.parametrize("cuts", [[], [1, 2]])
def test_no_centre_or_scale_is_the_value_of_a_row(cuts):
    frame = pd.DataFrame({"salary": [31_007.5, 52_113.25, 98_650.0], "age": [0.5, 41.0, 44.0], "y": [*"aba"]})
    in_steps(frame, cuts).forget(*xy(frame[1:2])).save("model")
    values = frame[["salary", "age"]].to_numpy().ravel()
    assert not np.isclose(stored_numbers("model")[:, None], values, rtol=1e-5).any()


def test_an_arrays_offset_is_not_the_value_of_a_row():
    Classifier().fit([[2.0**30, 1.0]], ["a"]).save("model")
    assert 2.0**30 not in stored_numbers("model")


@pytest.mark.slow
@pytest.mark.parametrize("head", ["ridge", "slda", "ranpac"])
def test_rows_are_forgotten_as_they_were_learned_whatever_was_decided_since(head):
    """Once all other rows are forgotten, nothing of them may be left in the sums."""
    frame = passengers(120).assign(shop=shops(120, 25).shop, flat=[7.0] * 8 + [*range(0, 224, 2)])
    frame.loc[:4, "x"] *= 1e-3
    last = normals(40, 0, 3, seed=1)
    options = {"temperature": 1.0, "settings": {"ranpac.width": 40, "ranpac.ridges": [1], "slda.shrinkages": [0.1]}}

    @settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
    @given(st.sets(st.integers(1, 119), max_size=8), st.permutations(range(120)))
    def check(cuts, order):
        model = in_steps(frame, sorted({*cuts, 5}), head=head, **options)
        first, second, third = (frame.iloc[rows] for rows in np.array_split(order, 3))
        model.forget(*xy(first)).partial_fit(*xy(first[:20])).forget(*xy(second)).save("model")
        model = Classifier.load("model")
        shutil.rmtree("model")
        alone = model.shard().partial_fit(*xy(last))
        model.merge(alone).forget(*xy(pd.concat([third, first[:20]])))
        again = model.shard().partial_fit(*xy(last))
        new = frame.assign(x=normals(120, 0, 3, seed=2).x)
        assert_allclose(model.predict_proba(new), again.predict_proba(new), atol=1e-7)

    check()


def test_forgetting_the_later_rows_brings_back_the_model_of_the_first():
    frame = passengers(200)
    frame.loc[:4, "x"] *= 1e-3
    model = in_steps(frame, [5]).forget(*xy(frame[5:]))
    assert_allclose(model.predict_proba(frame[:5]), in_steps(frame[:5], []).predict_proba(frame[:5]), atol=1e-9)


def test_forget_reaches_a_version_that_read_the_rows_otherwise(cli):
    frame = passengers(100)
    done(cli, "learn", "model", saved(frame[:5], "first.csv"), "--label", "y")
    expected = Classifier.load("model").forget(*xy(frame[:2])).predict_proba(frame[:5])
    done(cli, "learn", "model", saved(frame[5:], "rest.csv"))
    done(cli, "forget", "model", saved(frame.iloc[[0, 1, 6, 50]], "gone.csv"))
    done(cli, "undo", "model", "--past-forget")
    assert_allclose(Classifier.load("model").predict_proba(frame[:5]), expected, atol=1e-9)


@pytest.mark.parametrize("head", [None, "slda", "ncm", "fecam", "ranpac"])
def test_a_model_with_no_feature_yet_predicts_and_goes_on(head):
    frame = pd.DataFrame({"colour": ["red", "blue"] * 10, "y": ["a", "b"] * 10})
    model = Classifier(head=head, settings={"ranpac.width": 40}).fit(*xy(frame[:3]))
    assert model.predict(frame[:2]).tolist() == ["a", "a"]
    assert model.partial_fit(*xy(frame[3:])).score(*xy(frame)) == 1


@pytest.mark.parametrize("factor", [0.1, 10])
def test_a_column_that_is_ten_times_off_is_named(caplog, factor):
    def birds(seed):
        frame = normals(200, 0, 2, seed=seed)
        return frame.assign(x=39 + 4 * frame.x, z=np.exp(frame.z))

    logging.getLogger("cl_jax").addHandler(caplog.handler)
    model = Classifier().fit(*xy(birds(0)))
    new = birds(1)
    model.predict(new)
    model.predict(new[new.y == "a"])
    assert "other units" not in caplog.text
    for column in ("x", "z"):
        assert f"'{column}'" not in caplog.text
        model.predict(new.assign(**{column: new[column] * factor}))
        assert f"the column '{column}' is on another scale" in caplog.text


@pytest.mark.parametrize("head", [None, "slda"])
@pytest.mark.parametrize("value", [1e9, -1e12])
def test_an_arrays_value_that_could_not_be_forgotten_is_refused(head, value):
    x, y = (part.to_numpy() for part in xy(normals(100, 0, 3)))
    model = Classifier(head=head, temperature=1.0, settings={"slda.shrinkages": [0.1]}).fit(x, y)
    before = model.predict_proba(x)
    with pytest.raises(InputError, match=r"example 1 has the value .* in feature 2"):
        model.partial_fit([[0.0, value]], ["a"])
    with pytest.raises(InputError, match=r"example 101 has the value .* in feature 1"):
        Classifier(head=head).fit(np.vstack([x, [[value, 0.0]] * 2]), [*y, "a", "b"])
    model.partial_fit([[0.0, 5e5]], ["a"]).forget([[0.0, 5e5]], ["a"])
    assert_allclose(model.predict_proba(x), before, atol=1e-5)


def test_a_huge_value_in_a_column_of_zeros_is_forgotten():
    x, y = (part.to_numpy() for part in xy(normals(100, 0, 3).assign(z=0.0)))
    model = Classifier().fit(x, y)
    before = model.predict_proba(x)
    huge = [[1.0, 1e12], [2.0, 3.3e12]]
    model.partial_fit(huge, ["a", "b"]).forget(huge[1:], ["b"]).forget(huge[:1], ["a"])
    assert_allclose(model.predict_proba(x), before, atol=1e-7)


def test_a_table_of_the_last_release_predicts_the_same_and_goes_on(cli):
    shutil.copytree(ROOT / "tests" / "fixtures" / "first-rows", ".", dirs_exist_ok=True)
    first, rest, expected = (pd.read_csv(f"{name}.csv") for name in ("first", "rest", "predicted"))
    assert_allclose(Classifier.load("model").predict_proba(rest), expected, atol=1e-9)
    assert "learned 0 example(s)" in done(cli, "learn", "model", "rest.csv")
    longer = pd.concat([first, rest, rest[:1].assign(x=0.25, name="Newcomer")])
    assert "learned 1 example(s)" in done(cli, "learn", "model", saved(longer, "longer.csv"))
    done(cli, "forget", "model", saved(longer[5:], "later.csv"))
    assert b"person" not in content_of("model").lower()
    model = Classifier.load("model").forget(*xy(first[:4]))
    alone = model.shard().partial_fit(*xy(rest.drop(columns="name")))
    model.merge(alone).forget(*xy(first[4:]))
    assert_allclose(model.predict_proba(rest), alone.predict_proba(rest), atol=1e-7)


@pytest.mark.slow
def test_an_experiment_still_knows_a_source_whose_rare_value_has_become_common(cli):
    saved(normals(60, 0, 3).assign(port=["Cobh", *["Cherbourg"] * 59]), "jan.csv")
    saved(normals(60, 6, 9, seed=1).assign(port="Cobh").replace({"y": {"a": "c", "b": "d"}}), "feb.csv")
    command = ["--method", "sgd", "--label", "y", "--out", "run", "--data", "jan.csv"]
    done(cli, *command)
    assert b"cobh" not in content_of("run").lower()
    done(cli, *command, "feb.csv")
    assert b"Cobh" in content_of("run")
    done(cli, *command, "feb.csv")
