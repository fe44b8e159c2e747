"""What a request may not ask for together."""

import re
from typing import TYPE_CHECKING

from cl_jax.errors import InputError
from cl_jax.settings.benchmarks import BENCHMARKS
from cl_jax.settings.general import GENERAL
from cl_jax.settings.methods import parts_of

if TYPE_CHECKING:
    from cl_jax.settings.request import Choices, Request


def check_request(request: "Request", flags: "Choices") -> None:
    methods = [parts_of(method) for method in request.methods]
    for key, values in {"method": methods, "seeds": request.get("seeds")}.items():
        if not values or len(set(values)) < len(values):
            raise InputError(f"--{key} needs one or more values, each given once")
    if request.get("data") and "benchmark" in request.common:
        raise InputError("give either a benchmark or data, not both")
    for source in request.get("data"):
        if not source.strip():
            raise InputError("--data is empty: give an .npz, an image folder or tfds:NAME")
        if re.search("[\ud800-\udfff]", source):
            raise InputError(f"the path {source!a} is not UTF-8, so a run cannot store it: rename it")
    for flag, locations in {"data": request.get("data"), "out": [request.get("out")]}.items():
        for location in locations:
            check_local(f"--{flag}", location)
    used = {key for method in request.methods for key in request.own_settings(method)}
    for key in flags.keys() - GENERAL.keys() - used:
        raise InputError(f"{key} has no effect on {' or '.join(request.methods)}")
    for key in (key for key in flags if key.startswith("model.") and request.get("model")):
        raise InputError(f"{key} has no effect on your own model")
    _check_inputs(request, flags)
    _check_splits(request)
    _check_stream(request, flags)
    if request.get("objective") != "classification":
        _check_targets(request)


def _check_inputs(request: "Request", flags: "Choices") -> None:
    backbone, label, text = map(request.get, ("backbone", "label", "text"))
    if label and not request.get("data"):
        raise InputError("--label names a column of a table: give that as --data")
    if (text and not (label and backbone)) or (label and backbone and not text):
        raise InputError(
            "texts need all of --label, --text and a --backbone such as sentence-transformers/all-MiniLM-L6-v2"
        )
    if text and text.casefold() == label.casefold():
        raise InputError("--text and --label name the same column")
    if backbone and not request.get("data") and BENCHMARKS[request.get("benchmark")].permuted:
        raise InputError("--backbone needs pictures: give --data, or a benchmark that does not shuffle pixels")
    if 0 < request.get("backbone.size") < 16:
        raise InputError("backbone.size must be 16 or more")
    if request.get("backbone.rank") and request.get("model"):
        raise InputError("with backbone.rank the backbone is the model: leave out --model")
    for key, (value, *_) in flags.items():
        if key in GENERAL and value != GENERAL[key].default:
            if key in ("data.kind", "data.image_size") and (backbone or label):
                raise InputError(
                    f"{key} has no effect with a {'backbone, which has its own preprocessing' if backbone else 'table'}"
                )
            if key.startswith("backbone.") and not backbone:
                raise InputError(f"{key} has no effect without --backbone")
            if key in ("data.ignore", "data.categorical", "data.numeric") and (text or not label):
                raise InputError(f"{key} has an effect only on a table that is read without --text")
            if key.startswith("model.") and request.get("backbone.rank"):
                raise InputError(f"{key} has no effect with backbone.rank, where the backbone is the model")


def _check_targets(request: "Request") -> None:
    objective, sources = f"--objective {request.get('objective')}", request.get("data")
    if not sources:
        raise InputError(f"{objective} needs your own --data: every benchmark has classes")
    if request.get("scenario") == "class":
        raise InputError(f"{objective} has no classes to choose from: use --scenario task or domain")
    if request.get("tasks") > len(sources) or request.get("data.classes_per_task"):
        raise InputError(f"{objective} has no classes to split by: give one source for each task")


def _check_splits(request: "Request") -> None:
    by_class = len(request.get("data")) == 1 or not (
        request.get("data") or BENCHMARKS[request.get("benchmark")].permuted
    )
    for flag, given in {
        "--task-sizes": request.get("task_sizes"),
        "--class-order with names": "," in request.get("class_order"),
    }.items():
        if given and not (by_class and request.get("objective") == "classification"):
            raise InputError(f"{flag} applies only where a data set is split by class")
    if request.get("task_sizes") and request.get("data.classes_per_task"):
        raise InputError("give either --task-sizes or data.classes_per_task, not both")


def _check_stream(request: "Request", flags: "Choices") -> None:
    kind = request.get("stream")
    kinds = {"stream.disjoint": "blurry", "stream.blur": "blurry", "stream.spread": "gaussian"}
    for key in (key for key in flags if key.startswith("stream.") and flags[key] != [GENERAL[key].default]):
        if kind == "none" or kinds.get(key, kind) != kind:
            raise InputError(f"{key} has no effect without --stream {kinds.get(key, '')}".strip())
    if kind == "none":
        return
    if request.get("scenario") == "task":
        raise InputError("a stream tells of no task: use --scenario class or domain")
    if request.common.get("epochs", [1]) != [1]:
        raise InputError("a stream is one pass: leave out --epochs, or set stream.visits")
    if request.common.get("train.schedule", ["fixed"]) != ["fixed"] or any(
        "train.first" in key and flags[key] != [GENERAL[key].default] for key in flags
    ):
        raise InputError("a stream has no tasks to schedule: leave out train.schedule and the first task's settings")
    shuffled = not request.get("data") and BENCHMARKS[request.get("benchmark")].permuted
    if kind != "sharp" and (shuffled or request.get("objective") != "classification"):
        raise InputError(f"--stream {kind} mixes tasks that differ in their classes: here, use --stream sharp")


def check_local(flag: str, location: str) -> None:
    """A `Path` has lost the second slash."""
    if re.match(r"(?!tfds:)[a-z][a-z0-9+]+:/", location, re.IGNORECASE):
        raise InputError(f"{flag} takes a local path, not the address {location}: mount it, or copy it")
