"""The configuration of a run, as typed sections. Each default and each range stands here once."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from cl_jax.config.benchmarks import BENCHMARKS, Benchmark
from cl_jax.config.setting import (
    AT_LEAST_ZERO,
    COUNT,
    POSITIVE,
    SHARE,
    InputKind,
    Section,
    Setting,
    Settings,
    column_names,
    declared_settings,
    setting,
    settings_by_key,
)
from cl_jax.errors import InputError

MAX_TASKS = 1000
SEED = "[0, 4294967295]"
ALEXNET_KERNELS = (4, 3, 2)
ALEXNET_SMALLEST_SIDE = 19

TABLES: tuple[InputKind, ...] = ("a table",)
ARRAYS: tuple[InputKind, ...] = ("arrays or images",)
PIXELS: tuple[InputKind, ...] = ("arrays or images", "images that a backbone reads")
BACKBONES: tuple[InputKind, ...] = ("texts", "images that a backbone reads")

Precision = Literal["float32", "bfloat16"]


def _training_setting(default: Any, help: str, allowed: str = "") -> Any:
    """Declare a setting of gradient training, which may be swept and may differ between methods."""
    return setting(default, help, allowed, per_method=True, only_experiment=True)


class DataConfig(Section):
    """The sources of the examples, and how they are read and split."""

    name = "data"

    sources: tuple[str, ...] = setting(
        (),
        "your own data: an .npz, a table, a folder of images or .npy, or tfds:NAME; several are one task each",
        key="data",
        may_change=True,
    )
    valid_share: float = setting(
        0.1, "share of the training data held out for validation", "[0, 0.5]", only_experiment=True
    )
    test_share: float = setting(
        0.2, "share held out for testing, where there is no test split; 0 reports on validation data", "[0, 0.5]"
    )
    split_seed: int = setting(0, "the seed that draws that test split", SEED)
    classes_per_task: int = setting(
        0, "with 0, the benchmark decides, or yours are shared out evenly", "[0, 1e4]", needs_experiment=True
    )
    train_per_task: int = setting(
        0, "train on a sample of this size; 0 takes all examples", "[0, 1e9]", needs_experiment=True
    )
    test_per_task: int = setting(0, "test and validate on samples of this size; 0 takes all examples", "[0, 1e9]")
    test_every: int = setting(
        1, "test old tasks, and store a model, only after so many tasks and the last", COUNT, only_experiment=True
    )
    image_size: int = setting(
        0,
        "resize to this side; with 0, files become 32 unless all are one size up to 64",
        "[0, 1024]",
        affects=ARRAYS,
        for_classifier=True,
    )
    kind: Literal["auto", "images", "series", "features", "tokens"] = setting(
        "auto", "what arrays hold", affects=ARRAYS, for_classifier=True, in_protocol=False
    )
    pixel_range: int = setting(
        0,
        "the value of white in image arrays; 0 chooses 1, 255 or 65535",
        "[0, 1e9]",
        affects=PIXELS,
        for_classifier=True,
        in_protocol=False,
    )
    merge_names: bool = setting(
        True, "class names that differ only in their spelling are one", for_classifier=True, in_protocol=False
    )
    channels: Literal["auto", "first", "last"] = setting(
        "auto", "the channel axis of image arrays", affects=PIXELS, for_classifier=True
    )
    ignore: tuple[str, ...] = setting((), "a table's columns to leave out", affects=TABLES, for_classifier=True)
    categorical: tuple[str, ...] = setting(
        (), "a table's columns that hold categories, whatever they look like", affects=TABLES, for_classifier=True
    )
    numeric: tuple[str, ...] = setting(
        (), "a table's columns that hold numbers, whatever they look like", affects=TABLES, for_classifier=True
    )
    decimal: Literal["auto", "point", "comma"] = setting(
        "auto", "the decimal mark of a table's numbers", affects=TABLES, for_classifier=True
    )
    show_examples: bool = setting(
        False,
        "store your own examples with the worst mistakes, for the report",
        needs_experiment=True,
        in_protocol=False,
    )
    calibrate: bool = setting(
        False,
        "scale the confidences on validation data; it is on for backbones and tables",
        only_experiment=True,
        in_protocol=False,
    )
    reader: Literal["files", "tfds"] = setting("files", "how a benchmark is loaded", may_change=True, in_protocol=False)
    resident_gb: float = setting(
        1.0,
        "your data beyond this stays on disk, and is read ahead",
        AT_LEAST_ZERO,
        may_change=True,
        per_source=True,
        for_classifier=True,
        in_protocol=False,
    )
    max_gb: float = setting(
        8.0,
        "refuse a source that needs more memory than this",
        POSITIVE,
        may_change=True,
        per_source=True,
        for_classifier=True,
        in_protocol=False,
    )


class BackboneConfig(Section):
    """The pretrained network whose features are learned from."""

    name = "backbone"

    id: str = setting(
        "", "a network whose features are learned from: a Hugging Face id, a folder, or patches", key="backbone"
    )
    crop: bool = setting(
        False,
        "cut out the centre, as the backbone's files say, in place of resizing the whole",
        affects=("images that a backbone reads",),
        for_classifier=True,
    )
    size: int = setting(
        0,
        "the side of its images, or the most tokens of a text; 0 takes its own",
        "[0, 1024]",
        affects=BACKBONES,
        for_classifier=True,
    )
    rank: int = setting(
        0, "the rank of the adapters that are trained in it; with 0 it is frozen", "[0, 256]", needs_experiment=True
    )
    precision: Precision = setting(
        "float32",
        "the precision of its products; bfloat16 is for GPUs and TPUs",
        affects=BACKBONES,
        for_classifier=True,
    )


class StreamConfig(Section):
    """How examples arrive when there are no task boundaries."""

    name = "stream"

    kind: Literal["none", "sharp", "blurry", "gaussian"] = setting(
        "none", "one pass with no task or boundary, by how classes arrive", key="stream"
    )
    visits: int = setting(1, "how often the sequence of tasks comes", "[1, 1000]")
    disjoint: float = setting(0.5, "in a blurry stream, the share of the classes that keep to their task", "[0, 1]")
    blur: float = setting(0.1, "in a blurry stream, the share of the other classes' examples that stray", SHARE)
    spread: float = setting(0.5, "in a gaussian stream, the deviation of a class's arrival, in tasks", POSITIVE)
    evaluations: int = setting(20, "evenly spaced evaluations, for the anytime accuracy", "[0, 1e5]")
    test_examples: int = setting(1000, "the examples that each of those takes", COUNT)


class ModelConfig(Section):
    """The network that is trained."""

    name = "model"

    code: str = setting(
        "",
        "your own, as module:Name of a Flax module or a function that makes one",
        key="model",
        names_code=True,
        needs_experiment=True,
    )
    kind: Literal["mlp", "alexnet", "resnet18", "resnet18_reduced"] = _training_setting(
        "mlp", "the built-in network; by default alexnet for CIFAR and your own images"
    )
    widths: tuple[int, ...] = _training_setting((256, 256), "units or channels of each hidden layer", "[1, 65536]")
    dropout: tuple[float, ...] = _training_setting((0.0,), "rate of each hidden layer; the last repeats", SHARE)
    init: Literal["xavier", "pytorch"] = _training_setting(
        "xavier", "the first weights of heads, mlp and alexnet; pytorch is uniform within 1 / sqrt(inputs)"
    )
    precision: Precision = _training_setting(
        "float32", "the type of the products in training; bfloat16 is for GPUs and TPUs"
    )

    def check_layers(self) -> None:
        """Refuse widths and dropout rates that do not fit the kind of network, or each other."""
        widths = self.widths
        dropout = self.dropout
        if self.kind == "alexnet" and len(widths) <= len(ALEXNET_KERNELS):
            raise InputError("model.widths for alexnet lists three convolutions, then one or more dense layers")
        if self.kind.startswith("resnet") and any(dropout):
            raise InputError(f"{self.kind} has no dropout: leave out model.dropout")
        if not widths:
            raise InputError("model.widths needs at least one entry")
        if not dropout:
            raise InputError("model.dropout needs at least one entry")
        if any(rate != dropout[len(widths) - 1] for rate in dropout[len(widths) :]):
            raise InputError(f"model.dropout has {len(dropout)} rates for {len(widths)} layers")


class TrainConfig(Section):
    """The optimiser, the batches and the schedule."""

    name = "train"

    optimizer: Literal["sgd", "adam"] = _training_setting("sgd", "the optimiser")
    learning_rate: float = _training_setting(0.05, "the rate at the start of each task", POSITIVE)
    momentum: float = _training_setting(0.0, "the momentum of sgd", SHARE)
    weight_decay: float = _training_setting(0.0, "weight decay that is decoupled from the gradient", AT_LEAST_ZERO)
    keep_optimizer: bool = _training_setting(False, "carry the optimiser's state from task to task")
    keep_statistics: bool = _training_setting(
        True, "where weights are anchored, batch norm keeps the first task's statistics"
    )
    batch_size: int = _training_setting(64, "examples a step, on all devices together", "[1, 65536]")
    balance_tail: bool = _training_setting(
        True, "even out an epoch's last two batches if the last is under a quarter full"
    )
    schedule: Literal["plateau", "fixed", "cosine", "step"] = _training_setting(
        "plateau", "how the rate falls; only plateau ends a task early"
    )
    milestones: tuple[int, ...] = _training_setting(
        (), "the epochs after which the step schedule divides the rate", COUNT
    )
    first_epochs: int = _training_setting(0, "the first task's epochs; with 0 they are the others'", "[0, 1e9]")
    first_learning_rate: float = _training_setting(
        0.0, "the first task's rate; with 0 it is the others'", AT_LEAST_ZERO
    )
    first_milestones: tuple[int, ...] = _training_setting(
        (), "the first task's milestones, in place of the others'", COUNT
    )
    join_batches: bool = _training_setting(False, "replayed examples share the batch's pass, and its batch norm")
    patience: int = _training_setting(5, "epochs without a better validation objective that make a plateau", COUNT)
    rate_divisor: float = _training_setting(3.0, "what a plateau or a step divides the rate by", "(1, 1e9]")
    min_rate: float = _training_setting(1e-4, "a task ends when the rate falls below this", AT_LEAST_ZERO)

    def for_steps(self) -> "TrainConfig":
        """Return only the settings that a `Trainer` reads. The others belong to its optimiser, or to the loop."""
        return TrainConfig(
            keep_optimizer=self.keep_optimizer, keep_statistics=self.keep_statistics, join_batches=self.join_batches
        )


SECTIONS = (DataConfig, BackboneConfig, StreamConfig, ModelConfig, TrainConfig)


class Config(Section):
    """Everything that decides one method's results. A sweep has one for each candidate."""

    name = ""

    benchmark: str = setting("permuted_digits", "a named sequence of tasks", tuple(BENCHMARKS))
    scenario: Literal["task", "domain", "class"] = setting("task", "what is known at test time")
    objective: Literal["classification", "regression", "multilabel", "language"] = setting(
        "classification", "what the targets are"
    )
    label: str = setting("", "a table's column to predict", per_source=True, for_classifier=True)
    text: str = setting(
        "", "a table's column of texts; repeat it to read several as one text", names_columns=True, affects=("texts",)
    )
    encoding: str = setting(
        "",
        "the encoding of a table that is neither Unicode nor Windows-1252, such as cp1251",
        affects=("a table", "texts"),
        may_change=True,
        per_source=True,
        for_classifier=True,
        in_protocol=False,
    )
    tasks: int = setting(1, "the number of tasks", f"[1, {MAX_TASKS}]", may_change=True)
    epochs: int = _training_setting(200, "the most epochs that a task gets", COUNT)
    class_order: str = setting(
        "random",
        "the classes' names joined by commas; or drawn by seed, as they are, or as iCaRL and PyCIL have them",
        ("random", "natural", "icarl"),
        or_names=True,
    )
    task_sizes: tuple[int, ...] = setting(
        (), "each task's number of classes; the last repeats", "[1, 1e4]", needs_experiment=True
    )
    augment: tuple[str, ...] = setting(
        (),
        "change training examples: crop, flip, or module:function of a key and one",
        names_code=True,
        needs_experiment=True,
    )
    task_order: tuple[int, ...] = setting(
        (), "an explicit order of tasks, counted from 0", f"[0, {MAX_TASKS})", may_change=True, needs_experiment=True
    )
    seeds: tuple[int, ...] = setting((0,), "one run for each", SEED, in_protocol=False)
    reference: Literal["all", "final", "none"] = setting(
        "all", "joint models to train for the forgetting ratio", in_protocol=False
    )

    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    backbone: BackboneConfig = dataclasses.field(default_factory=BackboneConfig)
    stream: StreamConfig = dataclasses.field(default_factory=StreamConfig)
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    method: str = ""
    # These are the settings that the method's classes and the user's model declare themselves.
    parameters: Settings = dataclasses.field(default_factory=dict, hash=False)

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Config":
        """Make one from dotted keys. What is missing has its default."""
        sections: Any = {section.name: section_of(section, settings) for section in SECTIONS}
        parameters = {key: value for key, value in settings.items() if key not in GENERAL}
        others = {"method": settings.get("method", ""), "parameters": parameters}
        return section_of(cls, settings, **sections, **others)

    def flat(self) -> Settings:
        """Return the dotted keys under which it is stored. It names either a benchmark or the user's data."""
        settings: Settings = {"method": self.method}
        sections = [getattr(self, section.name) for section in SECTIONS]
        for section in (self, *sections):
            for name, declared in declared_settings(type(section)).items():
                settings[declared.key] = getattr(section, name)
        del settings["benchmark" if self.data.sources else "data"]
        return settings | self.parameters

    def shared(self) -> Settings:
        """Return the settings that decide the tasks, which all methods of a run have in common."""
        return {key: value for key, value in self.flat().items() if is_shared(key)}

    def changed(self, settings: Mapping[str, Any]) -> "Config":
        """Return a copy with new values for these dotted keys."""
        return self.of({**self.flat(), **settings})

    @property
    def chosen_benchmark(self) -> Benchmark | None:
        return None if self.data.sources else BENCHMARKS[self.benchmark]

    @property
    def text_columns(self) -> list[str]:
        return column_names(self.text)

    @property
    def is_stream(self) -> bool:
        return self.stream.kind != "none"


class Launch(Section):
    """What to run, where and how. All but the methods may change from one start of a run to the next."""

    name = ""

    method: tuple[str, ...] = setting(
        ("ewc_xda",),
        "a name, or parts joined by +, of which module:Class is your own; several are compared",
        names_code=True,
        in_protocol=False,
    )
    out: str = setting("", "the run's folder (default: under runs/, named from its settings)")
    data_dir: str = setting("", "where a benchmark's files are, or are downloaded to (default: your cache folder)")
    general: str = setting("", "for a language model: text that is only scored, to measure what fine-tuning costs")
    checkpoint_every: float = setting(
        60.0, "seconds between checkpoints inside a task; 0 takes every chance", AT_LEAST_ZERO, only_experiment=True
    )
    devices: int = setting(0, "devices to shard each batch over (default: all)", "[0, 65536]", only_experiment=True)
    vectorize: Literal["auto", "on", "off"] = setting(
        "auto", "vmap over seeds and swept values; auto does so for MLPs on accelerators", only_experiment=True
    )
    jobs: int = setting(
        0, "spread the methods, seeds and swept values over so many processes", "[0, 1e4]", needs_experiment=True
    )
    slurm: tuple[str, ...] = setting(
        (), "run those processes as Slurm jobs, with these options of sbatch", needs_experiment=True
    )
    metric: tuple[str, ...] = setting(
        (), "also report your own: module:function of outputs and targets", names_code=True, needs_experiment=True
    )
    tensorboard: bool = setting(False, "log each epoch to OUT/tensorboard", only_experiment=True)
    dry_run: bool = setting(False, "print how the data was read, and write nothing")


def section_of(section: Any, settings: Mapping[str, Any], **others: Any) -> Any:
    """Make a section from those of the dotted `settings` that it declares, and from `others` by field name."""
    fields = declared_settings(section)
    given = {name: settings[declared.key] for name, declared in fields.items() if declared.key in settings}
    return section(**given, **others)


LAUNCH = settings_by_key(Launch)
GENERAL = {"method": LAUNCH["method"]} | settings_by_key(Config, *SECTIONS) | LAUNCH
FLAGS = {key: declared for key, declared in GENERAL.items() if "." not in key}


def settings_that(name: str) -> dict[str, Setting]:
    """Return the general settings that have a property of `Setting`, such as `"per_method"`, by their keys."""
    return {key: declared for key, declared in GENERAL.items() if getattr(declared, name)}


def is_shared(key: str) -> bool:
    """Return whether a setting decides the tasks, so that all methods of an experiment have the same value."""
    return key in GENERAL and key not in LAUNCH and not GENERAL[key].per_method


def check_effects(keys: Iterable[str], kind: InputKind) -> None:
    """Refuse any of these settings that has no effect on this kind of input."""
    for key in keys:
        if key in GENERAL and kind not in GENERAL[key].affects:
            raise InputError(f"{key} has no effect on {kind}: leave it out")
