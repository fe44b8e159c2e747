"""How well a classifier does on labelled examples."""

from typing import Any

import numpy as np
from sklearn.metrics import confusion_matrix

from cl_jax.storage.files import Content

BINS, CONFUSIONS = 15, 10


def evaluation(names: list[str], truth: np.ndarray, shares: np.ndarray) -> Content:
    """Score the probabilities. `names` begins with the model's classes; an example of any other counts as wrong."""
    predicted, confidence = shares.argmax(axis=1), shares.max(axis=1)
    present, places = np.unique(np.concatenate([truth, predicted]), return_inverse=True)
    matrix = confusion_matrix(*np.split(places, 2)) if len(present) > 1 else np.array([[len(truth)]])
    names, unknown = [names[place] for place in present], [names[at] for at in present if at >= shares.shape[1]]
    wrong = sorted(zip(*np.nonzero(matrix - np.diag(matrix.diagonal())), strict=True), key=lambda pair: -matrix[pair])
    return {
        "accuracy": float(np.mean(predicted == truth)),
        "examples": len(truth),
        **calibration(confidence, predicted == truth),
        "classes": [
            {
                "class": name,
                "examples": int(row.sum()),
                "precision": _share(row[at], column),
                "recall": _share(row[at], row),
            }
            for at, (name, row, column) in enumerate(zip(names, matrix, matrix.T, strict=True))
        ],
        "confusions": [
            {"true": names[a], "predicted": names[b], "count": int(matrix[a, b])} for a, b in wrong[:CONFUSIONS]
        ],
        "unknown_classes": unknown,
    }


def calibration(confidence: np.ndarray, right: np.ndarray) -> Content:
    """Return the expected calibration error (Naeini et al., 2015), and the bins of confidence that it is taken over."""
    places = np.minimum(confidence * BINS, BINS - 1).astype(int)
    bins = [
        {
            "confidence": float(confidence[rows].mean()),
            "accuracy": float(right[rows].mean()),
            "examples": int(rows.sum()),
        }
        for rows in (places == place for place in np.unique(places))
    ]
    error = sum(abs(own["confidence"] - own["accuracy"]) * own["examples"] for own in bins) / len(right)
    return {"calibration_error": error, "calibration": bins}


def _share(part: Any, counts: np.ndarray) -> float | None:
    return float(part / counts.sum()) if counts.sum() else None
