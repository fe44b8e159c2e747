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
from tests.data.helpers import assert_same_examples, description, kept, tiny_run
from tests.helpers import results_in

BEGIN = ["--method", "slda", "--scenario", "class", "--out", "run", "--label", "team"]
EXPERIMENT = ["--set", "data.show_examples=true"]


def tickets(teams=("billing", "repairs"), count=80):
    """A team shows in the amount, or in the channel; a fifth of the ages are missing."""
    random = np.random.default_rng(len(teams[0]))
    team = np.resize(teams, count)
    usual = {"billing": (1500, "mail"), "repairs": (300, "phone"), "returns": (300, "app")}
    amount = [round(usual[name][0] + random.normal(0, 80), 2) for name in team]
    age = np.where(random.random(count) < 0.2, np.nan, random.integers(18, 80, count))
    return pd.DataFrame({"amount": amount, "channel": [usual[name][1] for name in team], "age": age, "team": team})


def read(origin, **settings):
    return description(origin, label="team", **settings)


def saved(frame, name="clean.csv"):
    frame.to_csv(name, index=False)
    return name


def assert_reads_as(cli, file, frame, *options):
    assert_same_examples(cli, file, saved(frame), "--label", "team", *options)


def written(text, name="t.csv", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


TITLES = {"numbers": "number", "categories": "category", "as asked": "ignored"}
TITLES |= {"ids": "id", "dates": "date", "free text": "text"}


def kind_of(column, origin, **settings):
    """Return what the description of a table takes a column for."""
    for line in read(origin, **settings).splitlines()[1:]:
        title, _, columns = line.partition(": ")
        if column in columns.split(", "):
            return next(kind for words, kind in TITLES.items() if words in title)
    raise AssertionError(f"{column} is not described")


def test_features_match_a_calculation_by_hand():
    rows = pd.DataFrame({"size": [1, 3, None, 3, 1, 9, 3], "colour": [*"rgrRg", "", "g"], "team": list("abababb")})
    frame = pd.concat([rows] * 10)
    results = tiny_run(frame, label="team", **{"data.test_share": 0.5})
    colour, size = results["preprocessing"]["columns"]
    assert colour[3] == 14 and list(colour[4]) == ["g", "r", ""]
    _, centre, scale, *_ = size
    standard = {value: round(np.float32((value - centre) / scale), 4) for value in (1, 3, 9)}
    assert {tuple(np.round(row[[14, 15, 1, 0, 2]], 4)) for row in np.concatenate(kept())} == {
        (standard[1], 0, 1, 0, 0),
        (standard[3], 0, 0, 1, 0),
        (0, 1, 1, 0, 0),
        (standard[3], 0, 1, 0, 0),
        (standard[1], 0, 0, 1, 0),
        (standard[9], 0, 0, 0, 1),
    }
    _, test = kept()
    tested = np.round(test[test[:, 15] == 0, 14] * scale + centre).astype(int)
    counts = np.bincount(frame["size"].dropna().astype(int)) - np.bincount(tested, minlength=10)
    trained = np.repeat(np.arange(10), counts)
    assert (centre, scale) == pytest.approx((trained.mean(), trained.std())), "scaled on the training rows alone"

    reversed_columns = tiny_run(frame.iloc[:, ::-1], "reversed", label="team", **{"data.test_share": 0.5})
    assert reversed_columns["sources"] == results["sources"]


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
    "a line break in a header": lambda f: f.rename(columns={"age": "A\nge"}).to_csv("t.csv", index=False),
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
def test_a_table_as_users_save_it_reads_as_a_clean_one(cli, form):
    FORMS[form](tickets())
    limit = csv.field_size_limit()
    assert_reads_as(cli, next(Path().glob("t.*")), tickets())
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
    inputs = tickets().drop(columns="team")
    model = cl_jax.Classifier(head="ncm").fit(convert(inputs), tickets().team)
    assert model.forget(inputs, tickets().team).class_count_.sum() == 0


def test_a_workbook_is_read_from_the_one_sheet_that_has_the_label(cli):
    def save(*sheets):
        with pd.ExcelWriter("t.xlsx") as writer:
            for number, sheet in enumerate(sheets):
                sheet.to_excel(writer, sheet_name=f"s{number}", index=False)
        return "t.xlsx"

    notes = pd.DataFrame({"by": ["export"], "on": ["Monday"]})
    assert_reads_as(cli, save(notes, tickets()), tickets())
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
def test_windows_1252_is_read_and_another_encoding_must_be_named(cli, word, encoding):
    written("city,team\n" + "Rome,a\n" * 2000 + f"{word},b\n" * 3, encoding=encoding)
    named = []
    if encoding != "cp1252":
        with pytest.raises(cl_jax.InputError, match="--encoding"):
            read("t.csv")
        named = ["--encoding", encoding]
    # The clean file is in UTF-8, which is read as that whichever encoding is named.
    frame = pd.DataFrame({"city": ["Rome"] * 2000 + [word] * 3, "team": ["a"] * 2000 + ["b"] * 3})
    assert_reads_as(cli, "t.csv", frame, *named)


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
        read(next(Path().glob("t.*")), **{"data.max_gb": 2e-5})


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('ab ,;"\n\té', min_size=1).map(lambda text: f"x{text}x"), min_size=1), st.sampled_from(",;\t"))
def test_any_text_that_a_csv_writer_writes_comes_back(cli, texts, separator):
    if not Path("model").exists():
        cli("learn", "model", saved(tickets()[["amount", "team"]]), "--label", "team", "--head", "ncm")
    pd.DataFrame({"body": texts, "amount": 1}).to_csv("t.csv", sep=separator, index=False)
    output = cli("predict", "model", "t.csv", "--keep", "body")[1]
    assert [row["body"] for row in csv.DictReader(io.StringIO(output, newline=""))] == texts


def test_a_later_table_may_have_another_number_format_and_typed_numbers_are_never_parsed(cli):
    first = pd.DataFrame({"x": np.arange(40) * 50 + 1.5, "z": np.arange(40) % 3, "team": [*"aab" * 7, *"abb" * 6, "b"]})
    first.to_csv("points.csv", index=False)
    first.to_csv("commas.csv", sep=";", decimal=",", index=False)
    for name in ("points", "commas"):
        assert cli("learn", name, f"{name}.csv", "--label", "team", "--head", "ncm")[0] == 0
    points = cl_jax.load("points")
    commas = cl_jax.load("commas")

    def check(model, later, x, z=1):
        def probabilities(x):
            return model(pd.DataFrame({"x": x, "z": z})).probabilities

        got = model(written(later, "later.csv") if isinstance(later, str) else later).probabilities
        assert_array_equal(got, probabilities(x))
        assert not np.array_equal(got, probabilities(np.multiply(x, 1000))), "the model tells the readings apart"

    check(points, 'x,z,other\n2.500,1,"1,5"\n', [2.5])
    check(points, 'x,z\n"2,500",1\n', [2500])
    check(commas, "x;z\n2.500;1\n", [2500])
    check(points, "x;z\n2,5;1\n", [2.5])
    check(commas, "x,z\n2.5,1\n", [2.5])
    check(commas, pd.DataFrame({"x": [1.125], "z": ["1,5"]}), [1.125], z=1.5)
    check(commas, pd.DataFrame({"x": [1.125, "1,5"], "z": 1}), [1.125, 1.5])
    check(points, "x;z\n2.500;1,5\n", [2500], z=1.5)
    check(points, "x;z\n2.500;1\n1,5;1\n", [2500, 1.5])
    with pytest.raises(cl_jax.InputError, match=r"'2\.500' in the column 'x', which is ambiguous"):
        points(written('x,z\n2.500,1\n"1,5",1\n', "later.csv"))


def test_the_user_decides_an_ambiguous_decimal_mark(cli):
    ambiguous = written("x;team\n1.200;a\n3.400;b\n")
    frame = pd.DataFrame({"x": [1200, 3400], "team": ["a", "b"]})
    assert_reads_as(cli, ambiguous, frame, "--set", "data.decimal=comma")


@pytest.mark.parametrize("form", ["({})", "{}-"])
def test_a_negative_number_may_be_written_as_in_accounts(cli, form):
    frame = tickets().assign(balance=np.resize([-1, -1, -1, 120.5, -3.25], 80))
    frame.assign(balance=[form.format(-x) if x < 0 else x for x in frame.balance]).to_csv("t.csv", index=False)
    assert_reads_as(cli, "t.csv", frame)


def test_a_fraction_far_down_a_column_of_whole_numbers_is_kept(cli):
    file = written("x,team\n" + "7,a\n" * 3000 + "7.25,b\n")
    assert_reads_as(cli, file, pd.DataFrame({"x": [7.25] + [7] * 3000, "team": ["b"] + ["a"] * 3000}))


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
    assert kind_of(name, frame) == kind_of(name, "t.csv") == kind


def test_the_user_overrides_a_decision():
    frame = tickets(count=200).assign(rank=N, code=N % 3)
    given = {"data.numeric": ("Rank",), "data.categorical": ("code",), "data.ignore": ("age",)}
    assert [kind_of(name, frame, **given) for name in ("rank", "code", "age")] == ["number", "category", "ignored"]


@pytest.mark.parametrize("file", ["t.parquet", "t.jsonl"])
def test_a_column_of_lists_gives_its_numbers(cli, file):
    vectors = np.random.default_rng(0).normal(size=(40, 3))
    frame = pd.DataFrame({"embedding": vectors.tolist(), "team": np.arange(40) % 2})
    frame.to_parquet("t.parquet")
    written("".join(json.dumps(row) + "\n" for row in frame.to_dict("records")), "t.jsonl")
    assert cli("learn", "model", file, "--label", "team", "--head", "ncm")[0] == 0
    model = cl_jax.Classifier.load("model")

    columns = pd.DataFrame(vectors, columns=[f"embedding[{place}]" for place in range(3)])
    expected = cl_jax.Classifier(head="ncm").fit(columns, frame.team).predict_proba(columns)
    assert_allclose(model.predict_proba(frame[["embedding"]]), expected)
    with pytest.raises(cl_jax.InputError, match="row 1 below the header has no list of 3 numbers"):
        model.predict(pd.DataFrame({"embedding": [[1.0]]}))


@pytest.mark.parametrize("kind", [[], EXPERIMENT])
def test_neither_ids_nor_dates_nor_copies_raise_the_reported_accuracy(cli, kind):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=100), "z": random.normal(size=100), "team": np.arange(100) // 50})
    frame = frame.assign(day=np.sort(DAYS[:100]).astype("datetime64[D]")).loc[np.arange(400) // 4]
    frame.assign(n=np.arange(400) + 900 * frame.team).to_csv("t.csv", index=False)
    errors = cli(*BEGIN, *kind, "--data", "t.csv")[2]
    assert "it holds ids: n" in errors and "it holds dates: day" in errors and "decimal point: x, z" in errors
    assert results_in("run")["runs"][0]["average_accuracy"] < 0.75
    if kind:
        valid, test = kept()
        assert len(test) == 80 and len({*map(bytes, test)}) == 20, "all four copies of a row are held out together"
        assert not {*map(bytes, valid)} & {*map(bytes, test)}


def test_a_table_of_a_few_distinct_rows_is_split_row_by_row():
    assert "billing (32+8), repairs (32+8)" in read(tickets()[["channel", "team"]])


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
