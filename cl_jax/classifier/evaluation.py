"""How well a classifier does on labelled examples."""

from pathlib import Path
from typing import Any

import numpy as np

from cl_jax.classifier.store import Stored
from cl_jax.data.preprocessing.checks import encode_labels
from cl_jax.data.preprocessing.values import table_texts
from cl_jax.data.previews import example_preview
from cl_jax.data.readers.tables import Table
from cl_jax.data.sources import Labelled, read_labelled
from cl_jax.report.evaluation import write_evaluation
from cl_jax.storage.files import Content

BINS = 15  # Calibration is measured in so many equal ranges of confidence.
MOST_CONFUSIONS = 10
MOST_MISTAKES = 24


def read_test_examples(stored: Stored, name: str, origin: Any, notes: list[str]) -> Labelled:
    """Return a source's test split if it has one of its own, and otherwise all its examples."""
    examples, test_split = read_labelled(name, origin, stored.model.inputs.schema, stored.config.reading, notes)
    return test_split or examples


def evaluate_examples(stored: Stored, source: Labelled, notes: list[str], page: Path | None, title: str) -> Content:
    """Return the figures that `evaluate --json` prints. A `page` gets them too, with the worst mistakes."""
    model, config = stored
    probabilities, _ = model.predict(source.name, source.x, notes, model.biases(config.class_weight))
    names, truth = encode_labels(source.name, source.labels, model.classes.names, model.merges_names, notes)
    figures = _figures(list(names), truth, probabilities)

    is_learned = np.zeros(len(truth), bool)
    for examples in model.as_learned(source.name, source.x).values():
        is_learned |= np.isin(examples.digests(), model.ledger.digests)
    figures["learned_before"] = int(is_learned.sum())
    if is_learned.any():
        notes.append(f"{is_learned.sum():,} of these examples equal learned ones, so new data may score lower")
    if unknown := figures["unknown_classes"]:
        notes.append(f"the model does not know the class(es) {', '.join(unknown[:10])}, which count as mistakes")

    if page:
        mistakes = _worst_mistakes(list(names), truth, probabilities, source.x, config.text)
        write_evaluation(page, f"{title} on {Path(source.name).name}", figures, mistakes)
    return figures


def calibration(confidence: np.ndarray, is_right: np.ndarray) -> Content:
    """Return the expected calibration error (Naeini et al., 2015), and the bins of confidence that it is taken over."""
    bin_numbers = np.minimum(confidence * BINS, BINS - 1).astype(int)
    bins = []
    total_error = 0.0
    for number in np.unique(bin_numbers):
        is_in_bin = bin_numbers == number
        mean_confidence = float(confidence[is_in_bin].mean())
        accuracy = float(is_right[is_in_bin].mean())
        count = int(is_in_bin.sum())
        bins.append({"confidence": mean_confidence, "accuracy": accuracy, "examples": count})
        total_error += abs(mean_confidence - accuracy) * count
    return {"calibration_error": total_error / len(is_right), "calibration": bins}


def _figures(names: list[str], truth: np.ndarray, probabilities: np.ndarray) -> Content:
    """Score the probabilities. `names` begins with the model's classes; an example of any other counts as wrong."""
    predicted = probabilities.argmax(axis=1)
    present = np.union1d(truth, predicted)
    present_names = [names[place] for place in present]
    matrix = np.zeros((len(present), len(present)), int)
    np.add.at(matrix, (np.searchsorted(present, truth), np.searchsorted(present, predicted)), 1)
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "examples": len(truth),
        **calibration(probabilities.max(axis=1), predicted == truth),
        "classes": _class_figures(present_names, matrix),
        "confusions": _commonest_confusions(present_names, matrix),
        "unknown_classes": [names[place] for place in present if place >= probabilities.shape[1]],
    }


def _class_figures(names: list[str], matrix: np.ndarray) -> list[Content]:
    """Return each class's precision and recall, from the confusion matrix `[true class, predicted class]`."""
    figures = []
    for place, name in enumerate(names):
        right = int(matrix[place, place])
        examples = int(matrix[place].sum())
        predictions = int(matrix[:, place].sum())
        precision = right / predictions if predictions else None
        recall = right / examples if examples else None
        figures.append({"class": name, "examples": examples, "precision": precision, "recall": recall})
    return figures


def _commonest_confusions(names: list[str], matrix: np.ndarray) -> list[Content]:
    pairs = [(true, predicted) for true, predicted in np.argwhere(matrix) if true != predicted]
    pairs.sort(key=lambda pair: -matrix[pair])
    return [
        {"true": names[true], "predicted": names[predicted], "count": int(matrix[true, predicted])}
        for true, predicted in pairs[:MOST_CONFUSIONS]
    ]


def _worst_mistakes(names: list[str], truth: np.ndarray, probabilities: np.ndarray, x: Any, text: str) -> list[Content]:
    """Return the most confident mistakes, each with a preview of its example."""
    predicted = probabilities.argmax(axis=1)
    confidence = probabilities.max(axis=1)
    wrong_rows = [row for row in np.argsort(-confidence, kind="stable") if predicted[row] != truth[row]]
    mistakes = []
    for row in wrong_rows[:MOST_MISTAKES]:
        mistake = {"true": names[truth[row]], "predicted": names[predicted[row]], "confidence": confidence[row]}
        mistakes.append(mistake | example_preview(_example_to_show(x, row, text)))
    return mistakes


def _example_to_show(x: Any, row: int, text: str) -> Any:
    """Return an example as a text or an image. Plain features mean nothing to a reader, so they get their number."""
    if isinstance(x, Table):
        table = x.taken(np.array([row]))
        if text:
            return table_texts(table, text)[0]
        return ", ".join(f"{header}: {column.iloc[0]}" for header, column in table.frame.items())
    example = x.iloc[row] if hasattr(x, "iloc") else x[row]
    is_picture = isinstance(example, np.ndarray) and example.ndim > 1
    if is_picture or isinstance(example, str | Path):
        return example
    return f"example {row + 1}"
