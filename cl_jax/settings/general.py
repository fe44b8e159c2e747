"""The settings that do not belong to a method."""

from cl_jax.settings.benchmarks import BENCHMARKS, MODELS
from cl_jax.settings.setting import AT_LEAST_ZERO, COUNT, POSITIVE, SHARE, Setting

MAX_TASKS = 1000

# Each of these is also a flag.
RUN = {
    "method": Setting(
        ("ewc_xda",), "a name, or parts joined by +, of which module:Class is your own; several are compared", item=str
    ),
    "benchmark": Setting("permuted_digits", "a named sequence of tasks", tuple(BENCHMARKS)),
    "data": Setting(
        (),
        "your own data: an .npz, a table, a folder of images or .npy, or tfds:NAME; several are one task each",
        item=str,
    ),
    "scenario": Setting("task", "what is known at test time", ("task", "domain", "class")),
    "objective": Setting(
        "classification",
        "what the targets are",
        ("classification", "regression", "multilabel"),
        before="classification",
    ),
    "model": Setting("", "your own, as module:Name of a Flax module or a function that makes one", before=""),
    "backbone": Setting(
        "", "a network whose features are learned from: a Hugging Face id, a folder, or patches", before=""
    ),
    "label": Setting("", "of a table: the column to predict", before=""),
    "text": Setting("", "of a table: the column that a text backbone reads", before=""),
    "encoding": Setting("", "of a table that is neither Unicode nor Windows-1252, such as cp1251", before=""),
    "tasks": Setting(1, "the number of tasks", f"[1, {MAX_TASKS}]"),
    "epochs": Setting(200, "the most epochs that a task gets", COUNT),
    "class_order": Setting(
        "random",
        "the classes' names joined by commas; or drawn by seed, as they are, or as iCaRL and PyCIL have them",
        ("random", "natural", "icarl"),
        or_names=True,
    ),
    "task_sizes": Setting((), "each task's number of classes; the last repeats", "[1, 1e4]", int, before=()),
    "stream": Setting(
        "none",
        "one pass with no task or boundary, by how classes arrive",
        ("none", "sharp", "blurry", "gaussian"),
        before="none",
    ),
    "augment": Setting(
        (), "change training examples: crop, flip, or module:function of a key and one", item=str, before=()
    ),
    "task_order": Setting((), "an explicit order of tasks, counted from 0", f"[0, {MAX_TASKS})", int),
    "seeds": Setting((0,), "one run for each", "[0, 4294967295]", int),
    "reference": Setting("all", "joint models to train for the forgetting ratio", ("all", "final", "none")),
}

DATA = {
    "data.valid_share": Setting(0.1, "share of the training data held out for validation", "[0, 0.5]"),
    "data.test_share": Setting(
        0.2, "share held out for testing, where there is no test split; 0 reports on validation data", "[0, 0.5]"
    ),
    "data.split_seed": Setting(0, "draws that test split", "[0, 4294967295]"),
    "data.classes_per_task": Setting(0, "0: the benchmark's, or your classes shared out evenly", "[0, 1e4]"),
    "data.train_per_task": Setting(0, "train on a sample of this size; 0: all", "[0, 1e9]"),
    "data.test_per_task": Setting(0, "test and validate on samples of this size; 0: all", "[0, 1e9]"),
    "data.test_every": Setting(
        1, "test old tasks, and store a model, only after every so many tasks and the last", COUNT, before=1
    ),
    "data.image_size": Setting(
        0, "resize to this side; 0: only files, to 32 unless all are one size up to 64", "[0, 1024]"
    ),
    "data.kind": Setting("auto", "what arrays hold", ("auto", "images", "series", "features", "tokens"), before="auto"),
    "data.pixel_range": Setting(0, "the value of white in all image arrays; 0: 1, 255 or 65535", "[0, 1e9]", before=0),
    "data.merge_names": Setting(True, "class names that differ only in their spelling are one", before=False),
    "data.channels": Setting("auto", "the channel axis of image arrays", ("auto", "first", "last")),
    "backbone.crop": Setting(
        False, "cut out the centre, as the backbone's files say; else resize the whole", before=False
    ),
    "backbone.size": Setting(
        0, "the side of its images, or the most tokens of a text; 0: its own", "[0, 1024]", before=0
    ),
    "backbone.rank": Setting(
        0, "of the low-rank adapters that are trained in it; 0: it is frozen", "[0, 256]", before=0
    ),
    "backbone.precision": Setting("float32", "of its products", ("float32", "bfloat16"), before="float32"),
    "data.ignore": Setting((), "a table's columns to leave out", item=str, before=()),
    "data.categorical": Setting(
        (), "a table's columns that hold categories, whatever they look like", item=str, before=()
    ),
    "data.numeric": Setting((), "a table's columns that hold numbers, whatever they look like", item=str, before=()),
    "data.decimal": Setting("auto", "the decimal mark of a table's numbers", ("auto", "point", "comma"), before="auto"),
    "data.show_examples": Setting(
        False, "store your own examples with the worst mistakes, for the report", before=True
    ),
    "data.calibrate": Setting(
        False, "scale the confidences on validation data; on for backbones and tables", before=False
    ),
    "stream.visits": Setting(1, "how often the sequence of tasks comes", "[1, 1000]", before=1),
    "stream.disjoint": Setting(0.5, "blurry: share of the classes that keep to their task", "[0, 1]", before=0.5),
    "stream.blur": Setting(0.1, "blurry: share of the other classes' examples that stray", SHARE, before=0.1),
    "stream.spread": Setting(0.5, "gaussian: the deviation of a class's arrival, in tasks", POSITIVE, before=0.5),
    "stream.evaluations": Setting(20, "evenly spaced ones, for the anytime accuracy", "[0, 1e5]", before=20),
    "stream.test_examples": Setting(1000, "how many each of those takes", COUNT, before=1000),
    "data.reader": Setting("files", "how a benchmark is loaded", ("files", "tfds")),
    "data.resident_gb": Setting(
        1.0, "your data beyond this stays on disk, and is read ahead", AT_LEAST_ZERO, before=1.0
    ),
    "data.max_gb": Setting(8.0, "refuse a source that needs more memory than this", POSITIVE),
}

TRAINING = {
    "model.kind": Setting("mlp", "by default alexnet for CIFAR and your own images", tuple(MODELS)),
    "model.widths": Setting((256, 256), "units or channels of each hidden layer", "[1, 65536]", int),
    "model.dropout": Setting((0.0,), "rate of each hidden layer; the last repeats", SHARE, float),
    "model.init": Setting(
        "xavier",
        "the first weights of heads, mlp and alexnet; pytorch is uniform within 1 / sqrt(inputs)",
        ("xavier", "pytorch"),
        before="xavier",
    ),
    "model.precision": Setting("float32", "of the products while training", ("float32", "bfloat16")),
    "train.optimizer": Setting("sgd", "the optimiser", ("sgd", "adam")),
    "train.learning_rate": Setting(0.05, "at the start of each task", POSITIVE),
    "train.momentum": Setting(0.0, "for sgd", SHARE),
    "train.weight_decay": Setting(0.0, "decoupled from the gradient", AT_LEAST_ZERO),
    "train.keep_optimizer": Setting(False, "carry the optimiser's state from task to task"),
    "train.keep_statistics": Setting(
        True, "where weights are anchored, batch norm keeps the first task's", before=False
    ),
    "train.batch_size": Setting(64, "examples a step, on all devices together", "[1, 65536]"),
    "train.balance_tail": Setting(
        True, "even out an epoch's last two batches if the last is under a quarter full", before=False
    ),
    "train.schedule": Setting(
        "plateau", "how the rate falls; only plateau ends a task early", ("plateau", "fixed", "cosine", "step")
    ),
    "train.milestones": Setting((), "step: the epochs after which the rate is divided", COUNT, int, before=()),
    "train.first_epochs": Setting(0, "for the first task; 0: as the others", "[0, 1e9]", before=0),
    "train.first_learning_rate": Setting(0.0, "for the first task; 0: as the others", AT_LEAST_ZERO, before=0.0),
    "train.first_milestones": Setting((), "for the first task, in place of the others'", COUNT, int, before=()),
    "train.join_batches": Setting(False, "replayed examples share the batch's pass, and batch norm", before=False),
    "train.patience": Setting(5, "epochs without a better validation objective that make a plateau", COUNT),
    "train.rate_divisor": Setting(3.0, "what a plateau or a step divides the rate by", "(1, 1e9]"),
    "train.min_rate": Setting(1e-4, "a task ends when the rate falls below this", AT_LEAST_ZERO),
}

# These say where and how a run executes. They may change from one start to the next.
EXECUTION = {
    "out": Setting("", "the run's folder (default: under runs/, named from its settings)"),
    "data_dir": Setting("", "where a benchmark's files are, or are downloaded to (default: your cache folder)"),
    "checkpoint_every": Setting(60.0, "seconds between checkpoints inside a task; 0 is every chance", AT_LEAST_ZERO),
    "devices": Setting(0, "devices to shard each batch over (default: all)", "[1, 65536]"),
    "vectorize": Setting(
        "auto", "vmap over seeds and swept values (auto: MLPs on accelerators)", ("auto", "on", "off")
    ),
    "jobs": Setting(0, "spread the methods, seeds and swept values over so many processes", "[1, 1e4]"),
    "slurm": Setting((), "run those processes as Slurm jobs, with these options of sbatch", item=str),
    "metric": Setting((), "also report your own: module:function of outputs and targets", item=str),
    "tensorboard": Setting(False, "log each epoch to OUT/tensorboard"),
    "dry_run": Setting(False, "print what was understood, and write nothing"),
}

GENERAL = RUN | DATA | TRAINING | EXECUTION
