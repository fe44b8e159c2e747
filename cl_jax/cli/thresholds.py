"""The flags `--min` and `--max`, with which `evaluate` fails a release check."""

import argparse
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from cl_jax.errors import InputError, RunError


class Threshold(NamedTuple):
    figure: str
    value: float
    is_minimum: bool


def parse(options: argparse.Namespace, figures: Sequence[str]) -> list[Threshold]:
    """Return the command's thresholds, each of which must name one of the `figures`."""
    thresholds = []
    for flag, assignments in {"--min": options.min, "--max": options.max}.items():
        for assignment in assignments:
            figure, _, text = assignment.lower().replace("rouge-l", "rouge_l").partition("=")
            try:
                value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
            except ValueError:
                value = math.nan
            if figure not in figures or not math.isfinite(value):
                raise InputError(f"{flag} takes FIGURE=NUMBER with one of {', '.join(figures)}, not '{assignment}'")
            if figure != "loss" and not 0 <= value <= 1:
                raise InputError(f"{figure} is a share from 0 to 1, not {text}")
            thresholds.append(Threshold(figure, value, flag == "--min"))
    return thresholds


def check(thresholds: Sequence[Threshold], figures: Mapping[str, Any]) -> None:
    """Raise the error that makes the command exit with 1, if a figure misses its threshold."""
    failures = []
    for figure, value, is_minimum in thresholds:
        found = figures[figure]
        if found is None:
            failures.append(f"{figure} cannot be measured on these examples")
        elif not (found >= value if is_minimum else found <= value):
            failures.append(f"{figure} is {found:.4g}, which is {'below' if is_minimum else 'above'} {value:g}")
    if failures:
        raise RunError("; ".join(failures))
