"""Closed-form heads on frozen features, beside scikit-learn on the same features with all the data at once.

The images are each CIFAR class's first. The texts are Debian's package `fortunes`, whose files are named by topic.
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score

import cl_jax
from cl_jax.data.readers.benchmarks import read_cifar
from cl_jax.experiment.prepare import prepare
from cl_jax.experiment.request import make_request
from cl_jax.experiment.user_code import UserCode
from cl_jax.report.tables import Number, TextTable
from cl_jax.storage.files import cache_folder
from experiments.harness import Experiment, parser, percent

IMAGES = "facebook/dinov2-small"
TEXTS = "sentence-transformers/all-MiniLM-L6-v2"
SAMPLES = {"cifar10": (100, 50, 5), "cifar100": (50, 20, 10)}  # training and test images a class, and tasks
TOPICS = ("art", "computers", "drugs", "education", "food", "law", "love", "politics", "science", "sports")
HEADS = ("ncm", "slda", "fecam", "ranpac")
AS_EXPERIMENT = {"data.show_examples": True}  # These figures are of the heads inside an experiment.
RIVALS = {
    "scikit-learn's LDA": lambda: LinearDiscriminantAnalysis(solver="lsqr", shrinkage="auto"),
    "scikit-learn's logistic regression": lambda: LogisticRegressionCV(Cs=np.logspace(-2, 2, 5), cv=3, max_iter=300),
}


def image_job(name: str, data_dir: str) -> dict[str, Any]:
    source = read_cifar(name, Path(data_dir or cache_folder() / "data"))
    arrays = {}
    for split, count in zip(("train", "test"), SAMPLES[name], strict=False):
        x = getattr(source, f"x_{split}")
        y = getattr(source, f"y_{split}")
        rows = np.concatenate([np.flatnonzero(y == label)[:count] for label in range(len(source.classes))])
        arrays |= {f"x_{split}": x[rows], f"y_{split}": y[rows]}
    return {"data": arrays, "backbone": IMAGES, "tasks": SAMPLES[name][2]}


def text_job(fortunes: Path) -> dict[str, Any]:
    """Up to 200 a topic."""
    texts = {topic: (fortunes / topic).read_text("latin-1").split("\n%\n")[:-1][:200] for topic in TOPICS}
    frame = pd.DataFrame([(text, topic) for topic, own in texts.items() for text in own], columns=["text", "topic"])
    return {"data": frame, "backbone": TEXTS, "tasks": 5, "label": "topic", "text": "text"}


def features(job: dict[str, Any]) -> Any:
    study = prepare(make_request(job | {"data": "given", "out": "runs/unused"}), UserCode(), [job["data"]])
    return study.corpus.sources[0]


def calibration_error(confidence: np.ndarray, right: np.ndarray, bins: int = 15) -> float:
    gaps = np.bincount(np.minimum(confidence * bins, bins - 1).astype(int), confidence - right)
    return float(np.abs(gaps).sum() / len(right))


def head(name: str, experiment: Experiment, method: str, job: dict[str, Any]) -> dict[str, Any]:
    started = time.perf_counter()
    one_task = {"tasks": 1} if method == "ranpac" else {}  # Each task takes a minute, and the result is the same.
    experiment.run(name, method, **job | AS_EXPERIMENT | one_task)
    seconds = time.perf_counter() - started
    predict = cl_jax.load(experiment.runs / name)
    source = features(job)
    shares = np.asarray(predict.predict_encoded(source.x_test).probabilities)
    right = np.array(predict.class_names())[shares.argmax(axis=1)] == np.array(source.classes)[source.y_test]
    return {
        "accuracy": right.mean(),
        "calibration_error": calibration_error(shares.max(axis=1), right),
        "seconds": seconds,
    }


def rival(name: str, kind: str, job: dict[str, Any]) -> dict[str, Any]:
    source = features(job)
    shares = RIVALS[kind]().fit(source.x_train, source.y_train).predict_proba(source.x_test)
    right = shares.argmax(axis=1) == source.y_test
    return {"accuracy": right.mean(), "calibration_error": calibration_error(shares.max(axis=1), right)}


def unknown(name: str, method: str, job: dict[str, Any]) -> dict[str, Any]:
    """With the first half of the classes known."""
    data = job["data"]
    half = len(np.unique(job["data"]["y_test"])) // 2
    known = {key: array[data[f"y{key[1:]}"] < half] for key, array in data.items()}
    with tempfile.TemporaryDirectory() as out:
        cl_jax.run(method, data=known, backbone=job["backbone"], settings=AS_EXPERIMENT, out=out)
        novelty = np.asarray(cl_jax.load(out).novelty_encoded(features(job).x_test))
        is_new = data["y_test"] >= half
    declined = {"known_declined": np.mean(novelty[~is_new] > 0), "unknown_declined": np.mean(novelty[is_new] > 0)}
    return {"auroc": roc_auc_score(is_new, novelty)} | declined


def on_patches(name: str, experiment: Experiment, scenario: str) -> dict[str, Any]:
    started = time.perf_counter()
    results = experiment.run(
        name, "slda", backbone="patches", benchmark="cifar", class_order="natural", scenario=scenario
    )
    return {"accuracy": results["runs"][0]["average_accuracy"], "seconds": time.perf_counter() - started}


def print_heads(experiment: Experiment, name: str, job: dict[str, Any]) -> None:
    cells = {kind: experiment.cell(f"{name}/{kind}", rival, kind, job) for kind in RIVALS}
    cells |= {method: experiment.cell(f"{name}/{method}", head, experiment, method, job) for method in HEADS}
    rows: Any = [
        [kind, percent([c["accuracy"]]), Number(c["calibration_error"], digits=3)] for kind, c in cells.items()
    ]
    print(TextTable([name, "accuracy", "calibration error"], rows).markdown())


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("parts", nargs="+", choices=[*SAMPLES, "texts", "unknown", "patches"])
    arguments.add_argument("--fortunes", type=Path, help="the folder of that package's files")
    options = arguments.parse_args()
    experiment = Experiment("pretrained", options.data_dir)
    for part in options.parts:
        if part == "unknown":
            job = image_job("cifar10", options.data_dir)
            for method in HEADS:
                print(method, experiment.cell(f"unknown/{method}", unknown, method, job))
        elif part == "patches":
            for scenario in ("task", "class"):
                print(scenario, experiment.cell(f"patches/{scenario}", on_patches, experiment, scenario))
        else:
            print_heads(
                experiment, part, text_job(options.fortunes) if part == "texts" else image_job(part, options.data_dir)
            )
