"""The classifier, learned in steps, beside scikit-learn on all the data at once.

`--files` holds `text/` with Banking77 and CLINC150, and `tables/` with the five tables, as CSV files. `choices`
compares the heads on validation data alone. The other parts report the default head on test data.
"""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from cl_jax import Classifier
from cl_jax.classifier.evaluation import calibration
from cl_jax.data.preprocessing.base import Encoded
from cl_jax.data.preprocessing.factory import IMAGE_BACKBONE, TEXT_BACKBONE
from cl_jax.report.tables import Number, TextTable
from experiments.harness import Experiment, parser
from experiments.pretrained import SAMPLES, image_job

TEXTS = ("banking77", "clinc150")
TABLES = {"titanic": "survived", "planets": "method", "penguins": "Species", "white_wine": "quality"}
TABLES |= {"bank_marketing": "y"}
VECTORS = ("digits", "iris", "wine", "breast_cancer")
HEADS = ("ridge", "ncm", "slda", "fecam")
DRAWS = 10


@cache
def template(backbone: str) -> Classifier:
    first = np.zeros((1, 8, 8, 3), np.uint8) if backbone == IMAGE_BACKBONE else ["first"]
    return Classifier(backbone).fit(first, [0])


def encoded(backbone: str, x: Any) -> Encoded:
    """The features stay in the cache, so an interrupted run loses none."""
    return template(backbone).model_.inputs.encoded("examples", x, [], "learn")


def texts(files: Path, backbone: str, name: str) -> tuple[Encoded, np.ndarray]:
    frame = pd.read_csv(files / "text" / f"{name}.csv")
    return encoded(backbone, frame.text.tolist()), frame.category.to_numpy(str)


def taken(x: Encoded, rows: np.ndarray) -> Encoded:
    return Encoded(x.digests[rows], x.features[rows])


def in_steps(backbone: str, x: Encoded, y: np.ndarray, steps: int) -> Classifier:
    """Each step brings new classes."""
    model = template(backbone).shard()
    for classes in np.array_split(np.random.RandomState(0).permutation(np.unique(y)), steps):
        model.partial_fit(taken(x, np.isin(y, classes)), y[np.isin(y, classes)])
    return model


def figures(model: Any, x: Any, y: Any) -> dict[str, float]:
    shares = model.predict_proba(x)
    right = model.classes_[shares.argmax(axis=1)] == np.asarray(y)
    return {"accuracy": right.mean(), "calibration_error": calibration(shares.max(axis=1), right)["calibration_error"]}


def logistic(x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    return LogisticRegression(C=30, max_iter=1000).fit(x, y)


def on_texts(_: str, files: Path, backbone: str, name: str) -> dict[str, float]:
    (x, y), (new, truth) = (texts(files, backbone, f"{name}_{split}") for split in ("train", "test"))
    model = in_steps(backbone, x, y, 10)
    rival = logistic(x.features, y)
    found = figures(model, new, truth) | {"logistic": rival.score(new.features, truth)}
    few = []
    for random in map(np.random.RandomState, range(DRAWS)):
        rows = np.concatenate([random.permutation(np.flatnonzero(y == label))[:5] for label in np.unique(y)])
        own = figures(in_steps(backbone, taken(x, rows), y[rows], 10), new, truth)
        few.append([*own.values(), logistic(x.features[rows], y[rows]).score(new.features, truth)])
    found |= zip(("five", "five_calibration_error", "five_logistic"), np.mean(few, axis=0), strict=True)
    if name == "clinc150":
        known = model.novelty(new)
        unknown = model.novelty(texts(files, backbone, "clinc150_out_of_scope")[0])
        found["auroc"] = roc_auc_score([0] * len(known) + [1] * len(unknown), np.r_[known, unknown])
        found |= {"known_declined": np.mean(known > 0), "unknown_declined": np.mean(unknown > 0)}
    return found


def table_split(files: Path, name: str, seed: int) -> list[Any]:
    frame = pd.read_csv(files / "tables" / f"{name}.csv", na_values="?")
    return train_test_split(frame.drop(columns=TABLES[name]), frame[TABLES[name]], test_size=0.25, random_state=seed)


def table_rivals(model: Classifier, x: pd.DataFrame, y: Any, new: pd.DataFrame, truth: Any) -> dict[str, float]:
    """They get the columns that the classifier chose, so that no id or date leaks to them."""
    columns = [*model.model_.inputs.columns]
    words = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    rivals = {"logistic": (numbers, LogisticRegression(max_iter=1000))}
    rivals["boosting"] = ("passthrough", HistGradientBoostingClassifier(random_state=0))
    scores = {}
    for name, (scaling, rival) in rivals.items():
        inputs = make_column_transformer((scaling, make_column_selector(dtype_include="number")), remainder=words)
        scores[name] = make_pipeline(inputs, rival).fit(x[columns], y).score(new[columns], truth)
    return scores


def on_table(_: str, files: Path, name: str) -> dict[str, float]:
    runs = []
    for seed in range(DRAWS):
        (x, new, y, truth) = table_split(files, name, seed)
        model = Classifier()
        for rows in np.array_split(np.arange(len(x)), 5):
            model.partial_fit(x.iloc[rows], y.iloc[rows])
        late = Classifier().fit(x[:5], y[:5]).partial_fit(x[5:], y[5:])
        orders = {"one_fit": Classifier().fit(x, y).score(new, truth), "five_rows_first": late.score(new, truth)}
        runs.append(figures(model, new, truth) | table_rivals(model, x, y, new, truth) | orders)
    return pd.DataFrame(runs).mean().to_dict()


def on_images(_: str, name: str, data_dir: str) -> dict[str, float]:
    data = image_job(name, data_dir)["data"]
    x, new = (encoded(IMAGE_BACKBONE, data[key]) for key in ("x_train", "x_test"))
    return figures(in_steps(IMAGE_BACKBONE, x, data["y_train"], SAMPLES[name][2]), new, data["y_test"])


def on_unknown_photos(_: str, head: str, draws: int, data_dir: str) -> dict[str, float]:
    """The head learns half of CIFAR-10's classes: the first five, or with `draws` that many random halves."""
    data = image_job("cifar10", data_dir)["data"]
    x, new = (encoded(IMAGE_BACKBONE, data[key]) for key in ("x_train", "x_test"))
    empty = Classifier(IMAGE_BACKBONE, head=head).fit(np.zeros((1, 8, 8, 3), np.uint8), [0])
    halves = [np.random.RandomState(seed).permutation(10)[:5] for seed in range(draws)] or [np.arange(5)]
    runs = []
    for classes in halves:
        rows = np.isin(data["y_train"], classes)
        novelty = empty.shard().partial_fit(taken(x, rows), data["y_train"][rows]).novelty(new)
        is_known = np.isin(data["y_test"], classes)
        declined = novelty > 0
        shares = {"unknown_declined": declined[~is_known].mean(), "known_declined": declined[is_known].mean()}
        runs.append(shares | {"auroc": roc_auc_score(~is_known, novelty)})
    return pd.DataFrame(runs).mean().to_dict()


def validation(_: str, files: Path, name: str, data_dir: str) -> dict[str, float]:
    """Each head learns four fifths of the training data, and is scored on the rest."""
    runs = []
    for seed in range(1 if name in TEXTS else DRAWS):
        backbone = TEXT_BACKBONE if name in TEXTS else IMAGE_BACKBONE if name in SAMPLES else None
        if name in TEXTS:
            x, y = texts(files, TEXT_BACKBONE, f"{name}_train")
        elif name in SAMPLES:
            data = image_job(name, data_dir)["data"]
            x = encoded(IMAGE_BACKBONE, data["x_train"])
            y = data["y_train"]
        elif name in TABLES:
            x, y = table_split(files, name, seed)[::2]
        else:
            x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
        splits = train_test_split(np.arange(len(y)), test_size=0.2, random_state=100 + seed)
        parts = [taken(x, rows) if backbone else getattr(x, "iloc", x)[rows] for rows in splits]
        (fitted, scored) = (np.asarray(y)[rows] for rows in splits)
        scores = {}
        for head in HEADS:
            model = Classifier(backbone, head=head)
            if backbone:
                model = model.fit(np.zeros((1, 8, 8, 3), np.uint8) if name in SAMPLES else ["first"], [0]).shard()
            scores[head] = model.partial_fit(parts[0], fitted).score(parts[1], scored)
        runs.append(scores)
    return pd.DataFrame(runs).mean().to_dict()


def show(title: str, cells: dict[str, dict[str, float]]) -> None:
    def number(key: str, value: float) -> Number:
        return Number(value, digits=3) if key.endswith(("error", "auroc")) else Number(100 * value)

    keys = list(dict.fromkeys(key for cell in cells.values() for key in cell))
    rows: Any = [[name, *(number(key, cell.get(key, np.nan)) for key in keys)] for name, cell in cells.items()]
    print(TextTable([title, *keys], rows).markdown())


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="+", choices=["texts", "tables", "images", "unknown", "choices"])
    arguments.add_argument("--files", type=Path, default=Path("data"))
    arguments.add_argument("--backbone", default=TEXT_BACKBONE, help="for the texts")
    options = arguments.parse_args()
    cell = Experiment("classifier").cell
    files = options.files
    short = options.backbone.rpartition("/")[2]
    measures = {
        "texts": lambda: {own: cell(f"{short}/{own}", on_texts, files, options.backbone, own) for own in TEXTS},
        "tables": lambda: {own: cell(own, on_table, files, own) for own in TABLES},
        "images": lambda: {own: cell(own, on_images, own, options.data_dir) for own in SAMPLES},
        "unknown": lambda: {
            f"{head}, {halves}": cell(f"unknown/{head}/{draws}", on_unknown_photos, head, draws, options.data_dir)
            for halves, draws in (("the first half", 0), ("random halves", DRAWS))
            for head in ("ridge", "fecam")
        },
        "choices": lambda: {
            own: cell(f"validation/{own}", validation, files, own, options.data_dir)
            for own in (*TEXTS, *SAMPLES, *TABLES, *VECTORS)
        },
    }
    for part in options.parts:
        show(part, measures[part]())
