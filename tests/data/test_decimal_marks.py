"""The decimal mark belongs to a file, and not to the model that reads it."""

import csv
import io
from pathlib import Path

import pandas as pd
import pytest

import cl_jax

# Every size has three decimals, so no cell tells which mark it has. Read a thousand times too large, all are "large".
SIZES = pd.DataFrame({"size": [1.125, 1.375, 2.125, 2.625, 7.125, 7.375, 8.125, 8.625] * 5})
SIZES["team"] = ["small" if size < 5 else "large" for size in SIZES["size"]]
PRODUCTS = {
    "classifier": ["learn", "model"],
    "experiment": ["--method", "slda", "--reference", "none", "--set", "data.show_examples=true", "--out", "model"],
}


def save(name, separator, mark, frame=SIZES):
    frame.to_csv(name, sep=separator, decimal=mark, index=False)
    return name


def learn(cli, product, file, *options):
    source = [file] if product == "classifier" else ["--data", file]
    status, _, errors = cli(*PRODUCTS[product], *source, "--label", "team", *options)
    assert status == 0, errors


def classes(cli, file):
    status, output, errors = cli("predict", "model", file)
    assert status == 0, errors
    return [row["class"] for row in csv.DictReader(io.StringIO(output))]


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("first", [(";", ","), (",", ".")])
def test_each_file_is_read_with_the_mark_that_its_separator_tells(cli, product, first):
    learn(cli, product, save("first.csv", *first))
    for later in ((",", "."), (";", ","), ("\t", ".")):
        assert classes(cli, save("later.csv", *later)) == list(SIZES.team)
    SIZES.astype(str).to_json("later.jsonl", orient="records", lines=True)
    assert classes(cli, "later.jsonl") == list(SIZES.team)
    Path("one.csv").write_text("size\n2.125\n")
    assert classes(cli, "one.csv") == ["small"]


def test_a_later_file_is_learned_with_its_own_mark(cli):
    learn(cli, "classifier", save("first.csv", ";", ",", SIZES[SIZES.team == "large"]))
    assert cli("learn", "model", save("later.csv", ",", ".", SIZES[SIZES.team == "small"]))[0] == 0
    assert classes(cli, save("new.csv", ",", ".")) == list(SIZES.team)


def test_a_data_frame_whose_numbers_pandas_left_as_texts_is_read(cli):
    learn(cli, "classifier", save("first.csv", ";", ","))
    texts = pd.read_csv("first.csv", sep=";")[["size"]]
    assert cl_jax.Classifier.load("model").predict(texts).tolist() == list(SIZES.team)


@pytest.mark.parametrize(
    ("first", "later"), [((",", "."), ("\t", ",")), ((",", "."), (";", ".")), ((";", ","), (",", ","))]
)
def test_a_file_of_another_kind_that_does_not_tell_is_refused(cli, first, later):
    learn(cli, "classifier", save("first.csv", *first))
    status, _, errors = cli("predict", "model", save("later.csv", *later))
    assert status == 2 and "in the column 'size', which is ambiguous" in errors


def test_a_mark_that_was_set_holds_for_later_files_of_that_kind_only(cli):
    versions = SIZES.assign(version="1.2")  # This column seems to show a decimal point.
    assert cli("learn", "model", save("first.csv", ";", ",", versions), "--label", "team")[0] == 2
    learn(cli, "classifier", "first.csv", "--set", "data.decimal=comma")
    assert classes(cli, save("later.csv", ";", ",", versions)) == list(SIZES.team)
    assert classes(cli, save("later.csv", ",", ".", versions)) == list(SIZES.team)
