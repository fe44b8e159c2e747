"""What a request may not ask for together."""

import logging
import re

from cl_jax.config.benchmarks import BENCHMARKS
from cl_jax.config.parsing import Choices, check_local
from cl_jax.config.schema import GENERAL, Config, check_effects
from cl_jax.config.setting import InputKind
from cl_jax.errors import InputError
from cl_jax.experiment.request import Request
from cl_jax.methods.names import parts_of

log = logging.getLogger("cl_jax")


def check_request(request: Request, flags: Choices) -> None:
    config = request.config
    methods = [parts_of(method) for method in request.methods]
    for key, values in {"method": methods, "seeds": config.seeds}.items():
        if not values or len(set(values)) < len(values):
            raise InputError(f"--{key} needs one or more values, each given once")
    if config.data.sources and "benchmark" in request.common:
        raise InputError("give either a benchmark or data, not both")
    for source in config.data.sources:
        if not source.strip():
            raise InputError("--data is empty: give an .npz, an image folder or tfds:NAME")
        if re.search("[\ud800-\udfff]", source):
            raise InputError(f"the path {source!a} is not UTF-8, so a run cannot store it: rename it")
    for flag, locations in {"data": config.data.sources, "out": [request.launch.out]}.items():
        for location in locations:
            check_local(f"--{flag}", location)
    used = {key for method in request.methods for key in request.own_settings(method)}
    for key in flags.keys() - GENERAL.keys() - used:
        raise InputError(f"{key} has no effect on {' or '.join(request.methods)}")
    for key in (key for key in flags if key.startswith("model.") and config.model.code):
        raise InputError(f"{key} has no effect on your own model")
    if request.launch.general:
        raise InputError("--general is for a language model, with --objective language")
    _check_inputs(config, flags)
    _check_effects(config, flags)
    _check_splits(config)
    _check_stream(request, flags)
    if config.objective != "classification":
        _check_targets(config)


def _check_inputs(config: Config, flags: Choices) -> None:
    backbone, label, text = config.backbone.id, config.label, config.text
    if label and not config.data.sources:
        raise InputError("--label names a column of a table: give that as --data")
    if (text and not (label and backbone)) or (label and backbone and not text):
        raise InputError(
            "texts need all of --label, --text and a --backbone such as sentence-transformers/all-MiniLM-L6-v2"
        )
    if label.casefold() in map(str.casefold, config.text_columns):
        raise InputError("--text and --label name the same column")
    if backbone and not config.data.sources and BENCHMARKS[config.benchmark].permuted:
        raise InputError("--backbone needs pictures: give --data, or a benchmark that does not shuffle pixels")
    if 0 < config.backbone.size < 16:
        raise InputError("backbone.size must be 16 or more")
    if config.backbone.rank and config.model.code:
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
            if key.startswith("model.") and config.backbone.rank:
                raise InputError(f"{key} has no effect with backbone.rank, where the backbone is the model")


def _check_effects(config: Config, flags: Choices) -> None:
    """Refuse settings that this kind of data would ignore."""
    changed = [key for key, (value, *_) in flags.items() if key in GENERAL and value != GENERAL[key].default]
    # Beside texts, a regression's targets have a decimal mark too.
    check_effects([key for key in changed if key != "data.decimal" or not config.text], _input_kind(config))
    sources = config.data.sources
    if sources and "data.reader" in changed:
        raise InputError("data.reader has no effect on your own --data")
    # It changes no result, and a script may pass it to all its runs.
    if sources and "data_dir" in changed and not any(name.lower().startswith("tfds:") for name in sources):
        log.warning("--data-dir has no effect on your own --data, whose paths start at the working folder")


def _input_kind(config: Config) -> InputKind:
    if config.label:
        return "texts" if config.text else "a table"
    if config.backbone.id:
        return "images that a backbone reads"
    return "arrays or images" if config.data.sources else "a benchmark"


def _check_targets(config: Config) -> None:
    objective, sources = f"--objective {config.objective}", config.data.sources
    if not sources:
        raise InputError(f"{objective} needs your own --data: every benchmark has classes")
    if config.scenario == "class":
        raise InputError(f"{objective} has no classes to choose from: use --scenario task or domain")
    if config.tasks > len(sources) or config.data.classes_per_task:
        raise InputError(f"{objective} has no classes to split by: give one source for each task")


def _check_splits(config: Config) -> None:
    by_class = len(config.data.sources) == 1 or not (config.data.sources or BENCHMARKS[config.benchmark].permuted)
    for flag, given in {
        "--task-sizes": config.task_sizes,
        "--class-order with names": "," in config.class_order,
    }.items():
        if given and not (by_class and config.objective == "classification"):
            raise InputError(f"{flag} applies only where a data set is split by class")
    if config.task_sizes and config.data.classes_per_task:
        raise InputError("give either --task-sizes or data.classes_per_task, not both")


def _check_stream(request: Request, flags: Choices) -> None:
    config, kind = request.config, request.config.stream.kind
    kinds = {"stream.disjoint": "blurry", "stream.blur": "blurry", "stream.spread": "gaussian"}
    for key in (key for key in flags if key.startswith("stream.") and flags[key] != [GENERAL[key].default]):
        if kind == "none" or kinds.get(key, kind) != kind:
            raise InputError(f"{key} has no effect without --stream {kinds.get(key, '')}".strip())
    if kind == "none":
        return
    if config.scenario == "task":
        raise InputError("a stream tells of no task: use --scenario class or domain")
    if request.common.get("epochs", [1]) != [1]:
        raise InputError("a stream is one pass: leave out --epochs, or set stream.visits")
    if request.common.get("train.schedule", ["fixed"]) != ["fixed"] or any(
        "train.first" in key and flags[key] != [GENERAL[key].default] for key in flags
    ):
        raise InputError("a stream has no tasks to schedule: leave out train.schedule and the first task's settings")
    shuffled = not config.data.sources and BENCHMARKS[config.benchmark].permuted
    if kind != "sharp" and (shuffled or config.objective != "classification"):
        raise InputError(f"--stream {kind} mixes tasks that differ in their classes: here, use --stream sharp")
