"""Refusing settings that contradict each other, or that would have no effect."""

import logging
import re
from collections.abc import Collection, Sequence

from cl_jax.config.parsing import Choices, check_local
from cl_jax.config.schema import GENERAL, Config, Launch, check_effects
from cl_jax.config.setting import InputKind
from cl_jax.errors import InputError
from cl_jax.heads import HEADS
from cl_jax.methods.names import method_name, parts_of

SMALLEST_BACKBONE_SIZE = 16
# Each of these settings belongs to one kind of stream.
STREAM_KINDS = {"stream.disjoint": "blurry", "stream.blur": "blurry", "stream.spread": "gaussian"}

log = logging.getLogger("cl_jax")


def check_conflicts(config: Config, launch: Launch, given: Choices, flags: Choices) -> None:
    """Refuse a request that cannot be met, before any data is read.

    Args:
        config: the settings that all methods share.
        launch: what to run, where and how.
        given: the settings that the command or its file gives.
        flags: those that the command itself gives. A file may hold settings that have no effect.
    """
    methods = [parts_of(method_name(method)) for method in launch.method]
    for flag, values in {"--method": methods, "--seeds": config.seeds}.items():
        if not values or len(set(values)) < len(values):
            raise InputError(f"{flag} needs one or more values, each given once")
    if config.data.sources and "benchmark" in given:
        raise InputError("give either a benchmark or data, not both")
    _check_locations(config, launch)
    for key in flags:
        if key.startswith("model.") and config.model.code:
            raise InputError(f"{key} has no effect on your own model")
    if launch.general:
        raise InputError("--general is for a language model, with --objective language")

    changed = [key for key, values in flags.items() if key in GENERAL and values[0] != GENERAL[key].default]
    _check_inputs(config)
    for key in changed:
        _check_fits_inputs(key, config)
    _check_fit_data(changed, config)
    _check_splits(config)
    _check_stream(config, given, changed)
    if config.objective != "classification":
        _check_targets(config)


def check_flags_matter(flags: Collection[str], configs: Sequence[Config]) -> None:
    """Refuse the flags of a new run that none of its `configs`, with their defaults filled in, would read."""
    first = configs[0]
    if all(map(_takes_no_steps, configs)):
        for key in flags:
            if key == "epochs" or key.startswith("train."):
                raise InputError(f"{key} has no effect on a closed-form head, which takes no steps: leave it out")
    if "train.patience" in flags and all(config.train.schedule != "plateau" for config in configs):
        raise InputError(f"train.patience has no effect with train.schedule={first.train.schedule}: leave it out")
    if "class_order" in flags and first.class_order != Config.class_order and _is_permuted(first):
        raise InputError(f"--class-order has no effect on {first.benchmark}, where each task has all classes")


def _takes_no_steps(config: Config) -> bool:
    """Return whether only a closed-form head learns. A stream's batch size still says how its examples arrive."""
    return config.method in HEADS and not (config.model.code or config.backbone.rank or config.is_stream)


def _is_permuted(config: Config) -> bool:
    benchmark = config.chosen_benchmark
    return benchmark is not None and benchmark.permuted


def _check_locations(config: Config, launch: Launch) -> None:
    for source in config.data.sources:
        if not source.strip():
            raise InputError("--data is empty: give an .npz, an image folder or tfds:NAME")
        if re.search("[\ud800-\udfff]", source):
            raise InputError(f"the path {source!a} is not UTF-8, so a run cannot store it: rename it")
        check_local("--data", source)
    check_local("--out", launch.out)


def _check_inputs(config: Config) -> None:
    """Refuse a backbone, a label and a column of texts that do not go together."""
    backbone = config.backbone.id
    if config.label and not config.data.sources:
        raise InputError("--label names a column of a table: give that as --data")
    if bool(config.text) != bool(config.label and backbone):
        raise InputError(
            "texts need all of --label, --text and a --backbone such as sentence-transformers/all-MiniLM-L6-v2"
        )
    if config.label.casefold() in map(str.casefold, config.text_columns):
        raise InputError("--text and --label name the same column")
    if backbone and _is_permuted(config):
        raise InputError("--backbone needs pictures: give --data, or a benchmark that does not shuffle pixels")
    if 0 < config.backbone.size < SMALLEST_BACKBONE_SIZE:
        raise InputError(f"backbone.size must be {SMALLEST_BACKBONE_SIZE} or more")
    if config.backbone.rank and config.model.code:
        raise InputError("with backbone.rank the backbone is the model: leave out --model")


def _check_fits_inputs(key: str, config: Config) -> None:
    """Refuse a setting that a backbone or a table would ignore, or that needs one."""
    if key in ("data.kind", "data.image_size"):
        if config.backbone.id:
            raise InputError(f"{key} has no effect with a backbone, which has its own preprocessing")
        if config.label:
            raise InputError(f"{key} has no effect with a table")
    if key.startswith("backbone.") and not config.backbone.id:
        raise InputError(f"{key} has no effect without --backbone")
    if key in ("data.ignore", "data.categorical", "data.numeric") and _input_kind(config) != "a table":
        raise InputError(f"{key} has an effect only on a table that is read without --text")
    if key.startswith("model.") and config.backbone.rank:
        raise InputError(f"{key} has no effect with backbone.rank, where the backbone is the model")


def _check_fit_data(changed: list[str], config: Config) -> None:
    """Refuse settings that this kind of data would ignore."""
    # Beside texts, a regression's targets have a decimal mark too.
    check_effects([key for key in changed if key != "data.decimal" or not config.text], _input_kind(config))
    sources = config.data.sources
    if sources and "data.reader" in changed:
        raise InputError("data.reader has no effect on your own --data")
    # This only warns, because it changes no result, and a script may pass it to all its runs.
    if sources and "data_dir" in changed and not any(name.lower().startswith("tfds:") for name in sources):
        log.warning("--data-dir has no effect on your own --data, whose paths start at the working folder")


def _input_kind(config: Config) -> InputKind:
    if config.label:
        return "texts" if config.text else "a table"
    if config.backbone.id:
        return "images that a backbone reads"
    return "arrays or images" if config.data.sources else "a benchmark"


def _check_splits(config: Config) -> None:
    """Refuse the settings that split a data set by class, where none is split."""
    has_one_data_set = len(config.data.sources) <= 1 and not _is_permuted(config)
    if not has_one_data_set or config.objective != "classification":
        if config.task_sizes:
            raise InputError("--task-sizes applies only where a data set is split by class")
        if "," in config.class_order:
            raise InputError("--class-order with names applies only where a data set is split by class")
    if config.task_sizes and config.data.classes_per_task:
        raise InputError("give either --task-sizes or data.classes_per_task, not both")


def _check_stream(config: Config, given: Choices, changed: list[str]) -> None:
    kind = config.stream.kind
    for key in changed:
        if key in STREAM_KINDS and kind != STREAM_KINDS[key]:
            raise InputError(f"{key} has no effect without --stream {STREAM_KINDS[key]}")
        if key.startswith("stream.") and not config.is_stream:
            raise InputError(f"{key} has no effect without --stream")
    if not config.is_stream:
        return
    if config.scenario == "task":
        raise InputError("a stream tells of no task: use --scenario class or domain")
    if given.get("epochs", [1]) != [1]:
        raise InputError("a stream is one pass: leave out --epochs, or set stream.visits")
    if given.get("train.schedule", ["fixed"]) != ["fixed"] or any(key.startswith("train.first") for key in changed):
        raise InputError("a stream has no tasks to schedule: leave out train.schedule and the first task's settings")
    if kind != "sharp" and (_is_permuted(config) or config.objective != "classification"):
        raise InputError(f"--stream {kind} mixes tasks that differ in their classes: here, use --stream sharp")


def _check_targets(config: Config) -> None:
    """Refuse what needs classes, where the targets are values or sets of labels."""
    objective = f"--objective {config.objective}"
    if not config.data.sources:
        raise InputError(f"{objective} needs your own --data: every benchmark has classes")
    if config.scenario == "class":
        raise InputError(f"{objective} has no classes to choose from: use --scenario task or domain")
    if config.tasks > len(config.data.sources) or config.data.classes_per_task:
        raise InputError(f"{objective} has no classes to split by: give one source for each task")
