"""CSV, Parquet and data frames, as users save them."""

import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import cl_jax
from cl_jax.data.sheets import read_sheet
from cl_jax.data.tables import table_source
from cl_jax.settings.request import ALL
from tests.helpers import results_in

SETTINGS = {key: setting.default for key, setting in ALL.items()} | {"label": "team"}


def tickets(teams=("billing", "repairs"), count=80):
    """A team shows in the amount, or in the channel; a fifth of the ages are missing."""
    random, team = np.random.default_rng(len(teams[0])), np.resize(teams, count)
    usual = {"billing": (1500, "mail"), "repairs": (300, "phone"), "returns": (300, "app")}
    amount = [round(usual[name][0] + random.normal(0, 80), 2) for name in team]
    age = np.where(random.random(count) < 0.2, np.nan, random.integers(18, 80, count))
    return pd.DataFrame({"amount": amount, "channel": [usual[name][1] for name in team], "age": age, "team": team})


def read(origin, **settings):
    source, columns = table_source(read_sheet("table", origin, SETTINGS), SETTINGS | settings, [])
    return source, columns


def test_features_match_a_calculation_by_hand():
    frame = pd.DataFrame({"size": [1, 3, None, 3, 1, 9], "colour": [*"rgrRg", ""], "team": list("ababab")})
    source, (size, colour) = read(frame, **{"data.test_share": 0.01})
    assert colour.categories == ("r", "g", "") and colour.slots == 14
    rows = {tuple(np.round(row[:5], 4)) for row in np.concatenate([source.x_train, source.x_test])}
    standard = {value: round(np.float32((value - size.centre) / size.scale), 4) for value in (1, 3, 9)}
    assert rows == {
        (standard[1], 0, 1, 0, 0),
        (standard[3], 0, 0, 1, 0),
        (0, 1, 1, 0, 0),
        (standard[3], 0, 1, 0, 0),
        (standard[1], 0, 0, 1, 0),
        (standard[9], 0, 0, 0, 1),
    }
    known = source.x_train[source.x_train[:, 1] == 0, 0]
    assert (known.mean(), known.std()) == pytest.approx((0, 1), abs=1e-6), "scaled on the training rows alone"


FORMS = {
    "semicolons and decimal commas": lambda f: f.to_csv("t.csv", sep=";", decimal=",", index=False),
    "tabs in UTF-16": lambda f: f.to_csv("t.csv", sep="\t", encoding="utf-16", index=False),
    "Windows": lambda f: f.to_csv("t.csv", lineterminator="\r\n", encoding="utf-8-sig", index=False),
    "an index": lambda f: f.to_csv("t.csv", na_rep="N/A"),
    "thousands": lambda f: f.assign(amount=f.amount.map("{:,.2f}".format)).to_csv("t.csv", index=False),
    "typed": lambda f: (
        f.assign(
            channel=f.channel.where(f.index % 3 > 0, " " + f.channel.str.upper()),
            team=f.team.where(f.index % 7 > 0, f.team.str.title()),
        )
        .rename(columns={"team": "Team "})
        .to_csv("t.csv", index=False)
    ),
    "a running number and names": lambda f: f.assign(id=f.index + 7, who=[f"n{i}" for i in f.index]).to_csv(
        "t.csv", index=False
    ),
    "empty rows": lambda f: Path("t.csv").write_text(f.to_csv(index=False).replace("\n", "\n\n", 3) + ",,,\n"),
    "Parquet": lambda f: pytest.importorskip("pyarrow") and f.to_parquet("t.parquet"),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_users_save_it_reads_as_a_clean_one(form):
    FORMS[form](tickets())
    assert read(next(Path().glob("t.*")))[0].fingerprint() == read(tickets())[0].fingerprint()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,team\n"1,200",x\n"3,400",y\n', "'1,200' in the column 'a' is ambiguous"),
        ("a,team\n1,x\n2,y\n3 kg,y\n", "row 3 below the header has '3 kg'"),
        ("a,team\n" + "".join(f"{n} kg,{n % 2}\n" for n in range(30)), "the column 'a' has units"),
        ("a,team\n1,x\n2,\n", "row 2 below the header has no 'team'"),
        ("a,b,team\n1,2,x\n1,2,5,y\n", "line 3 has 4 cells"),
        ("a,b,team\n1,2,x\n1,y\n", "line 3 has 2 cells"),
        ("a,a,team\n1,2,x\n", "two columns named 'a'"),
        ("Report of May\na,team\n1,x\n", "first row must be the header"),
        ("a,team\n", "a row for each example"),
        ("a,team\n1,\udce9\n", "save it as CSV UTF-8"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(text, message):
    Path("t.csv").write_text(text, errors="surrogateescape")
    with pytest.raises(cl_jax.InputError, match=message):
        read("t.csv")


def test_a_later_table_brings_a_class_and_a_category_and_predict_matches_columns_by_name(cli):
    tickets().to_csv("jan.csv", index=False)
    tickets(["returns"]).iloc[:, ::-1].to_csv("feb.csv", sep=";", index=False)
    begin = ["--method", "slda", "--scenario", "class", "--reference", "none", "--data", "jan.csv", "--out", "run"]
    assert "give --label, one of amount" in cli(*begin)[2]
    assert "channel (2 categories)" in cli(*begin, "--label", "team")[2]
    Path("jan.csv").unlink()
    assert cli("learn", "run", "feb.csv")[0] == 0 and results_in("run")["runs"][0]["average_accuracy"] == 1

    new = tickets(["repairs", "returns", "billing"], 9)
    new.drop(columns="team").iloc[:, ::-1].rename(columns=str.upper).assign(other=1).to_csv("new.csv", index=False)
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new.csv")[1])))
    assert [row["class"] for row in rows] == list(new.team)
    assert_allclose([float(row["confidence"]) for row in rows], cl_jax.load("run")(new).probabilities.max(1), atol=1e-4)
    new.assign(channel="fax").to_csv("new.csv", index=False)
    assert "knows no category ['fax']" in cli("predict", "run", "new.csv")[2]
    new.drop(columns="age").to_csv("new.csv", index=False)
    assert "has no column 'age'" in cli("predict", "run", "new.csv")[2]


@pytest.mark.slow
def test_a_data_frame_with_numbers_to_predict():
    results = cl_jax.run(
        "sgd", data=tickets(count=400), label="amount", objective="regression", reference="none", out="run"
    )
    assert results["runs"][0]["average_accuracy"] > 0.9
