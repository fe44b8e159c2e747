"""Tables as users save them: each form gives the clean file's result, or a message that names the cause."""

import csv
import gzip
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cl_jax
from cl_jax.data.preprocessing.schema import infer_schema
from cl_jax.data.preprocessing.values import table_texts, table_values
from cl_jax.data.readers.limits import Limits
from cl_jax.data.readers.tables import read_table
from cl_jax.data.sources import read_input_table as read_inputs
from cl_jax.experiment.reading import read_corpus
from tests.helpers import (
    config_of,
    results_in,
)

CONFIG = config_of().changed({"label": "team"})
BEGIN = ["--method", "slda", "--scenario", "class", "--out", "run", "--label", "team"]
EXPERIMENT = ["--set", "data.show_examples=true"]


def tickets(teams=("billing", "repairs"), count=80):
    """A team shows in the amount, or in the channel; a fifth of the ages are missing."""
    random, team = np.random.default_rng(len(teams[0])), np.resize(teams, count)
    usual = {"billing": (1500, "mail"), "repairs": (300, "phone"), "returns": (300, "app")}
    amount = [round(usual[name][0] + random.normal(0, 80), 2) for name in team]
    age = np.where(random.random(count) < 0.2, np.nan, random.integers(18, 80, count))
    return pd.DataFrame({"amount": amount, "channel": [usual[name][1] for name in team], "age": age, "team": team})


def read(origin, stored=None, **settings):
    origin = str(origin) if isinstance(origin, Path) else origin
    name = origin if isinstance(origin, str) else "table"
    corpus = read_corpus(CONFIG.changed(settings | {"data": (name,)}), [origin], spec=stored)
    return corpus.sources[0], corpus.spec


def written(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def kinds(origin, **settings):
    return {field.name: field.kind for field in read(origin, **settings)[1].schema}


def test_features_match_a_calculation_by_hand():
    frame = pd.DataFrame({"size": [1, 3, None, 3, 1, 9, 3], "colour": [*"rgrRg", "", "g"], "team": list("abababb")})
    source, spec = read(frame, **{"data.test_share": 0.01})
    colour, size = spec.columns
    assert colour.categories == ("g", "r", "") and colour.slots == 14
    rows = {tuple(np.round(row[[14, 15, 1, 0, 2]], 4)) for row in np.concatenate([source.x_train, source.x_test])}
    standard = {value: round(np.float32((value - size.centre) / size.scale), 4) for value in (1, 3, 9)}
    assert rows == {
        (standard[1], 0, 1, 0, 0),
        (standard[3], 0, 0, 1, 0),
        (0, 1, 1, 0, 0),
        (standard[3], 0, 1, 0, 0),
        (standard[1], 0, 0, 1, 0),
        (standard[9], 0, 0, 0, 1),
    }
    known = source.x_train[source.x_train[:, 15] == 0, 14]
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
    "Parquet": lambda f: f.to_parquet("t.parquet"),
    "Parquet with a named index": lambda f: f.set_index(pd.Index(f.amount * 2, name="code")).to_parquet("t.parquet"),
    "Parquet with binary labels": lambda f: f.assign(team=f.team.map(str.encode)).to_parquet("t.parquet"),
    "Parquet with categories and times": lambda f: f.assign(
        channel=f.channel.astype("category"), seen=pd.Timestamp("2024-01-01") + pd.to_timedelta(f.index % 5, "D")
    ).to_parquet("t.parquet"),
    "a title": lambda f: written("Team\nReport, May;\n\n" + f.to_csv(index=False)),
    "Excel's separator line": lambda f: written("sep=;\r\n" + f.to_csv(index=False, sep=";", decimal=",")),
    "a line break in a header": lambda f: f.rename(columns={"age": "age\nin years"}).to_csv("t.csv", index=False),
    "bars": lambda f: f.to_csv("t.txt", sep="|", index=False),
    "spaces and quotes": lambda f: written(f.to_csv(index=False, quoting=csv.QUOTE_ALL).replace('","', '", "')),
    "a separator at each end": lambda f: written(f.to_csv(index=False).replace("s\n", "s,\n")),
    "old Mac line ends": lambda f: f.to_csv("t.csv", lineterminator="\r", index=False),
    "the columns in reverse": lambda f: f.iloc[:, ::-1].to_csv("t.csv", index=False),
    "German thousands": lambda f: f.assign(
        amount=[f"{x:_.2f}".replace(".", ",").replace("_", ".") for x in f.amount]
    ).to_csv("t.csv", sep=";", decimal=",", index=False),
    "gzip": lambda f: f.to_csv("t.csv.gz", index=False),
    "zip": lambda f: f.to_csv("t.csv.zip", index=False),
    "JSON Lines": lambda f: f.to_json("t.jsonl", orient="records", lines=True),
    "a JSON array": lambda f: f.to_json("t.json", orient="records", indent=2),
    "Excel": lambda f: f.to_excel("t.xlsx", index=False),
    "Excel with a margin, and some numbers as text": lambda f: f.assign(
        amount=[str(x) if i % 2 else x for i, x in enumerate(f.amount)]
    ).to_excel("t.xlsx", startrow=3, startcol=2, index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_table_as_users_save_it_reads_as_a_clean_one(form):
    FORMS[form](tickets())
    limit = csv.field_size_limit()
    assert read(next(Path().glob("t.*")))[0].fingerprint() == read(tickets())[0].fingerprint()
    assert csv.field_size_limit() == limit == 131072


def as_polars_gives_it(frame):
    """Polars numbers its categories with unsigned integers."""
    table = pa.table(frame)
    channels = table["channel"].dictionary_encode().cast(pa.dictionary(pa.uint32(), pa.string()))
    return table.set_column(1, "channel", channels)


@pytest.mark.parametrize(
    "convert", [pa.table, as_polars_gives_it, pd.DataFrame.convert_dtypes, lambda f: f.astype(object)]
)
def test_other_data_frames_read_alike(convert):
    assert read(convert(tickets()))[0].fingerprint() == read(tickets())[0].fingerprint()


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_label():
    def save(*sheets):
        with pd.ExcelWriter("t.xlsx") as writer:
            for number, sheet in enumerate(sheets):
                sheet.to_excel(writer, sheet_name=f"s{number}", index=False)
        return "t.xlsx"

    notes = pd.DataFrame({"by": ["export"], "on": ["Monday"]})
    assert read(save(notes, tickets()))[0].fingerprint() == read(tickets())[0].fingerprint()
    with pytest.raises(cl_jax.InputError, match="same columns in the sheets 's0' and 's2'"):
        read(save(tickets(), notes, tickets()))


@pytest.mark.parametrize(
    ("word", "encoding"),
    [
        *((word, "cp1252") for word in ("Zürich", "“Été” à 5 €", "ação", "it’s")),
        ("Москва", "cp1251"),
        ("東京都", "shift_jis"),
        ("北京", "gbk"),
        ("Łódź", "cp1250"),
        ("Zürich", "mac_roman"),
    ],
)
def test_windows_1252_is_read_and_another_encoding_must_be_named(word, encoding):
    written("city,team\n" + "Rome,a\n" * 2000 + f"{word},b\n", encoding=encoding)
    if encoding != "cp1252":
        with pytest.raises(cl_jax.InputError, match="--encoding"):
            read_table("t", "t.csv")
    named = "" if encoding == "cp1252" else encoding
    assert table_texts(read_table("t", "t.csv", encoding=named), "city")[-1] == word
    assert table_texts(read_table("t", written(f"city\n{word}\n"), encoding=encoding), "city")[0] == word


ROWS = [f"{n % 7},{'xy'[n % 2]},note\n" for n in range(1000)]


def with_rows(changes):
    return "a,team,note\n" + "".join(changes.get(line, row) for line, row in enumerate(ROWS, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_rows({102: '1,x,"open\n'}), "line 102 has a quote"),
        (with_rows({102: '"1,x,open\n'}), "line 102 has a quote"),
        (with_rows({102: '1,x,"open\n', 500: '1,x,"quoted, rightly"\n'}), "line 102 has a quote"),
        (with_rows({900: "1,x\n"}), "line 900 has 2 cells"),
        (with_rows({900: "a,team,note\n"}), "row 899 below the header repeats the header"),
        ('a,team\n"1,200",x\n"3,400",y\n', "'1,200' in the column 'a', which is ambiguous"),
        ("a;team\n1.200;x\n3.400;y\n", "'1.200' in the column 'a', which is ambiguous"),
        ('a,team\n"1,5",x\n2.5,y\n3.5,y\n', "among the numbers"),
        ("a,team\n1,x\n2,y\n3 kg,y\n", "row 3 below the header has '3 kg'"),
        ("a,team\n1.5,x\ninf,y\n", "row 2 below the header has a value beyond 1e30"),
        ("a,team\n" + "".join(f"{n} kg,{n % 2}\n" for n in range(30)), "the column 'a' has units"),
        ("a,team\n" + "".join(f"(${n}.5),0\n{n}.5,1\n" for n in range(30)), "the column 'a' has units or signs"),
        ("a,team\n1,x\n2,\n", "row 2 below the header has no 'team'"),
        ("team,a\nx,1\ny,2\nTotal,3\n", "row 3 below the header holds the totals"),
        ("a,b,team\n1,2,x\n1,2,5,y\n", "line 3 has 4 cells"),
        ("a,a,team\n1,2,x\n", "two columns named 'a'"),
        ("a,crew\n1,x\n", "no column 'team'. Its header has 'a', 'crew'"),
        ("a,team\n", "a row for each example"),
        ("", "is empty"),
    ],
    ids=lambda value: value[-30:],
)
def test_what_is_ambiguous_or_broken_is_named(text, message):
    with pytest.raises(cl_jax.InputError, match=message):
        read(written(text))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", b'{"a": 1, "team": "x"}\n{"a": 2,\n', "line 2 is not valid JSON"),
        ("t.jsonl", b'{"a": 1, "team": "x"}\n7\n', "line 2 is not an object"),
        ("t.csv.gz", gzip.compress(b"a,team\n1,x\n" * 99, mtime=0)[:-20], "cannot unpack"),
        ("t.csv.gz", b"a,team\n1,x\n", "cannot read"),
        ("t.xlsx", b"a,team\n1,x\n", "not a workbook"),
        ("t.parquet", b"a,team\n1,x\n", "is damaged"),
    ],
    ids=range(6),
)
def test_a_damaged_file_is_named(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(cl_jax.InputError, match=message):
        read(name)


def test_a_frame_with_two_columns_of_one_name_is_refused():
    for frame in (tickets().rename(columns={"age": "amount"}), pa.table([[1], [2], [3]], ["amount", "amount", "team"])):
        with pytest.raises(cl_jax.InputError, match="two columns named 'amount'"):
            read(frame)


@pytest.mark.parametrize("form", ["Windows", "gzip", "JSON Lines", "Excel", "Parquet"])
def test_every_format_is_held_to_the_limit(form):
    FORMS[form](tickets(count=800))
    with pytest.raises(cl_jax.InputError, match=r"the limit is 2e-05 GB"):
        read_table("t", next(Path().glob("t.*")), limits=Limits(2e-5))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;"\n\té', min_size=1).map(lambda text: f"x{text}x"), min_size=1), st.sampled_from(",;\t"))
def test_any_text_that_a_csv_writer_writes_comes_back(texts, separator):
    pd.DataFrame({"body": texts, "team": "a"}).to_csv("t.csv", sep=separator, index=False)
    assert table_texts(read_table("t", "t.csv", ["team"]), "body").tolist() == texts


def later_numbers(first, later):
    spec = read(written(first))[1]
    origin = written(later, "later.csv") if isinstance(later, str) else later
    return table_values(read_inputs("later", origin, spec.schema, CONFIG), spec.schema)["x"].tolist()


def test_a_later_table_may_have_another_number_format_and_typed_numbers_are_never_parsed():
    points, commas = "x,z,team\n1.5,7,a\n2.25,8,b\n", "x;z;team\n1,5;7;a\n2,25;8;b\n"
    assert later_numbers(points, 'x,z,other\n2.500,1,"1,5"\n') == [2.5]
    assert later_numbers(points, 'x,z\n"2,500",1\n') == later_numbers(commas, "x;z\n2.500;1\n") == [2500]
    assert later_numbers(points, "x;z\n2,5;1\n") == later_numbers(commas, "x,z\n2.5,1\n") == [2.5]
    assert later_numbers(commas, pd.DataFrame({"x": [1.125], "z": ["1,5"]})) == [1.125]
    assert later_numbers(commas, pd.DataFrame({"x": [1.125, "1,5"], "z": 1})) == [1.125, 1.5]
    assert later_numbers(points, "x;z\n2.500;1,5\n") == [2500]
    assert later_numbers(points, "x;z\n2.500;1\n1,5;1\n") == [2500, 1.5]
    with pytest.raises(cl_jax.InputError, match=r"'2\.500' in the column 'x', which is ambiguous"):
        later_numbers(points, 'x,z\n2.500,1\n"1,5",1\n')
    spec = read(written("x;team\n1.200;a\n3.400;a\n"), **{"data.decimal": "comma"})[1]
    assert 1000 < spec.columns[0].centre < 3600


@pytest.mark.parametrize("form", ["({})", "{}-"])
def test_a_negative_number_may_be_written_as_in_accounts(form):
    frame = tickets().assign(balance=np.resize([-1, -1, -1, 120.5, -3.25], 80))
    frame.assign(balance=[form.format(-x) if x < 0 else x for x in frame.balance]).to_csv("t.csv", index=False)
    assert read("t.csv")[0].fingerprint() == read(frame)[0].fingerprint()


def test_a_fraction_far_down_a_column_of_whole_numbers_is_kept():
    table = read_table("t", written("x,team\n" + "7,a\n" * 3000 + "7.25,a\n"))
    assert table_values(table, infer_schema(table, "team"))["x"][-2:].tolist() == [7, 7.25]


N = np.arange(200)
DAYS = pd.Timestamp("2024-02-01") + pd.to_timedelta(N % 28, "D")
DATE_FORMATS = (
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d.%m.%Y",
    "%d %b %Y",
    "%B %d, %Y",
    "%d-%b",
    "%Y%m%d",
    "%FT%H:%M:%SZ",
)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("c", np.where(N < 100, N, N + 5000), "id"),
        ("c", np.where(N == 7, np.nan, N), "id"),
        ("c", np.random.default_rng(0).permutation(300)[:200], "id"),
        ("customerId", N * 7919 % 10007, "id"),
        ("store_id", N % 4, "category"),
        ("c", [f"T-{n}" for n in N], "text"),
        ("c", [str(10007 * n) if n % 4 else f"A/5 {n}" for n in N], "text"),
        ("c", [f"{n % 9}@example.org" for n in N], "text"),
        *(("c", DAYS.strftime(form), "date") for form in DATE_FORMATS),
        ("c", 45323 + N % 28, "date"),
        ("opened_at", 45323 + N / 7.3, "date"),
        ("c", np.random.default_rng(0).integers(30_000, 90_000, 200), "number"),
        ("c", np.random.default_rng(0).integers(0, 400, 200), "number"),
        ("day", N % 28, "number"),
        ("c", np.resize(["may", "oct"], 200), "category"),
        ("c", np.resize(["10-19", "20-29"], 200), "category"),
        ("c", np.resize(["1", "2", "3", "5+"], 200), "category"),
        ("c", np.resize([True, False], 200), "category"),
        ("c", np.resize([True, False, None], 200), "category"),
        ("c", [b"a", b"\xff"] * 100, "category"),
    ],
)
def test_what_a_column_is_taken_for(name, values, kind):
    frame = tickets(count=200).assign(**{name: values})
    frame.to_csv("t.csv", index=False)
    assert kinds(frame)[name] == kinds("t.csv")[name] == kind


def test_the_user_overrides_a_decision():
    frame = tickets(count=200).assign(rank=N, code=N % 3)
    given = {"data.numeric": ("Rank",), "data.categorical": ("code",), "data.ignore": ("age",)}
    assert [kinds(frame, **given)[name] for name in ("rank", "code", "age")] == ["number", "category", "ignored"]


def test_a_column_of_lists_gives_its_numbers():
    vectors = np.random.default_rng(0).normal(size=(40, 3))
    frame = pd.DataFrame({"embedding": vectors.tolist(), "team": np.arange(40) % 2})
    frame.to_parquet("t.parquet")
    written("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")), "t.jsonl")
    for origin in (frame, "t.parquet", "t.jsonl"):
        table = read_table("t", origin)
        assert_array_equal(np.transpose([*table_values(table, infer_schema(table, "team")).values()]), vectors)
    with pytest.raises(cl_jax.InputError, match="row 1 below the header has no list of 3 numbers"):
        read(frame.assign(embedding=[[1.0]] * 40), read(frame)[1])


@pytest.mark.parametrize("kind", [[], EXPERIMENT])
def test_neither_ids_nor_dates_nor_copies_raise_the_reported_accuracy(cli, kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=100), "z": random.normal(size=100), "team": np.arange(100) // 50})
    frame = frame.assign(day=np.sort(DAYS[:100]).astype("datetime64[D]")).loc[np.arange(400) // 4]
    frame.assign(n=np.arange(400) + 900 * frame.team).to_csv("t.csv", index=False)
    source = read("t.csv")[0]
    assert not {*map(bytes, source.x_train)} & {*map(bytes, source.x_test)} and len(source.x_test) == 80
    errors = cli(*BEGIN, *kind, "--data", "t.csv")[2]
    assert "it holds ids: n" in errors and "it holds dates: day" in errors and "decimal point: x, z" in errors
    assert results_in("run")["runs"][0]["average_accuracy"] < 0.75


def test_a_table_of_a_few_distinct_rows_is_split_row_by_row():
    source = read(tickets()[["channel", "team"]])[0]
    assert np.bincount(source.y_test).tolist() == [8, 8]


@pytest.mark.parametrize("kind", [[], EXPERIMENT])
def test_other_spellings_of_a_label_are_the_same_class(cli, kind):
    for name, labels in {"a": [0, 1], "b": [False, True], "c": ["\uff10", "1.0"]}.items():
        tickets(count=40).assign(team=np.resize(labels, 40)).to_csv(f"{name}.csv", index=False)
    errors = cli(*BEGIN, *kind, "--data", "a.csv", "b.csv", "c.csv")[2]
    assert "'True' is taken as '1'" in errors
    assert [sorted(task["classes"]) for task in results_in("run")["runs"][0]["tasks"]] == [["0", "1"]] * 3


@pytest.mark.parametrize("kind", [[], EXPERIMENT])
def test_a_later_table_brings_a_class_and_a_category_and_predict_matches_columns_by_name(cli, kind):
    tickets().to_csv("jan.csv", index=False)
    tickets(["returns"]).iloc[:, ::-1].to_csv("feb.csv", sep=";", index=False)
    begin = ["--method", "slda", "--scenario", "class", "--reference", "none", "--data", "jan.csv", "--out", "run"]
    begin += kind
    assert "give --label, one of amount" in cli(*begin)[2]
    assert "categories: channel" in cli(*begin, "--label", "team")[2]
    Path("jan.csv").unlink()
    assert cli("learn", "run", "feb.csv")[0] == 0 and results_in("run")["runs"][0]["average_accuracy"] == 1

    new = tickets(["repairs", "returns", "billing"], 9)
    new.drop(columns="team").iloc[:, ::-1].rename(columns=str.upper).assign(other=1).to_csv("new.csv", index=False)
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new.csv")[1])))
    assert [row["class"] for row in rows] == list(new.team)
    assert_allclose([float(row["confidence"]) for row in rows], cl_jax.load("run")(new).probabilities.max(1), atol=1e-4)
    lines = new.assign(id=[f"00{n}" for n in range(9)]).to_csv(index=False).splitlines()
    written("\n".join([*lines[:3], ",,,,", *lines[3:], ",,,,"]), "new.csv")
    rows = list(csv.DictReader(io.StringIO(cli("predict", "run", "new.csv", "--keep", "id")[1])))
    assert [(row["file"], row["id"]) for row in rows] == [(f"new.csv[{n + (n > 1)}]", f"00{n}") for n in range(9)]
    new.assign(channel="fax").to_csv("new.csv", index=False)
    assert "knows no category ['fax']" in cli("predict", "run", "new.csv")[2]
    new.drop(columns="age").to_csv("new.csv", index=False)
    assert "has no column 'age'" in cli("predict", "run", "new.csv")[2]


@pytest.mark.slow
def test_a_data_frame_with_numbers_to_predict():
    rows = tickets(count=500).dropna()  # Rows without an age have equal inputs, and would be held out together.
    results = cl_jax.run("sgd", data=rows, label="amount", objective="regression", reference="none", out="run")
    assert results["runs"][0]["average_accuracy"] > 0.9
