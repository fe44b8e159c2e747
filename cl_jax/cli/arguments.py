"""The command line's grammar. Settings stay text here, and `cl_jax.config` checks them."""

import argparse
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from cl_jax import __version__
from cl_jax.config.parsing import typed
from cl_jax.config.schema import FLAGS
from cl_jax.errors import InputError, unknown

EXAMPLES = """\
examples:
  %(prog)s --method ewc_xda
  %(prog)s --method sgd ewc ewc_xda hat --seeds 0 1 2 --out runs/comparison
  %(prog)s --method ewc --set ewc.strength=10,100,1000
  %(prog)s --method er+ewc --data photos/ --tasks 5 --scenario class
  %(prog)s --method my_package:MAS+er --set mas.strength=1,10
  %(prog)s learn router tickets.csv --label team
  %(prog)s learn bot chats.jsonl --objective language --backbone HuggingFaceTB/SmolLM2-135M-Instruct

other commands:
  %(prog)s list [BENCHMARK]             methods, benchmarks, settings and defaults
  %(prog)s report FOLDER...             tables, figures and report.html
  %(prog)s learn FOLDER SRC...          begin a classifier or a language model, or give any folder more data
  %(prog)s predict FOLDER INPUT...      CSV on standard output
  %(prog)s evaluate FOLDER SRC          how well it does on labelled data
  %(prog)s edit FOLDER --rename A=B     rename, merge or drop classes; --drop also takes a model's task
  %(prog)s forget FOLDER SRC...         remove examples that it has learned
  %(prog)s history FOLDER               list its changes; undo FOLDER takes back the last
  %(prog)s export FOLDER FILE.onnx      the model, to run without cl_jax

The same command resumes a run, or prints its results. More --tasks or --data continues it,
and more methods, --seeds or swept values extend it.
"""
METAVARS = {
    "augment": "NAME",
    "backbone": "NAME",
    "checkpoint_every": "S",
    "data": "SRC",
    "data_dir": "DIR",
    "encoding": "NAME",
    "general": "FILE",
    "label": "COLUMN",
    "metric": "NAME",
    "model": "NAME",
    "out": "DIR",
    "seeds": "S",
    "slurm": "KEY=VALUE",
    "task_order": "I",
    "task_sizes": "N",
    "text": "COLUMN",
}
NAME_AN_INPUT = ("benchmark", "label", "general", "backbone", "model")  # Who gives two of these means both.
SEVERAL: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}

Commands = argparse._SubParsersAction

log = logging.getLogger("cl_jax")


class StoreOnce(argparse.Action):
    """Store a flag's value, and refuse a second one, which argparse would let replace the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given_once", {})
        if given.setdefault(self.dest, values) != values:
            parser.error(f"{flag} is given twice, but takes one value")
        setattr(namespace, self.dest, values)


class StoreLast(argparse.Action):
    """Let a later value replace an earlier one, as scripts do with their defaults, and say which counts."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier not in (None, values):
            log.info(f"{flag} {values} replaces the earlier {flag} {earlier}")
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """A parser that raises `InputError` where argparse would print its usage and exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)
        self.register("action", None, StoreOnce)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def parse_arguments(argv: list[str], prog: str) -> argparse.Namespace:
    """Return the options of a command line. A line that names no command means `train`."""
    parser = Parser(prog=prog)
    commands = parser.add_subparsers(dest="command", required=True)
    _add_train(commands, prog)
    for add in (_add_list, _add_report, _add_learn, _add_predict, _add_evaluate, _add_changes, _add_export):
        add(commands)
    if not argv or argv[0].startswith("-"):
        argv = ["train", *argv]
    name = argv[0].lower()
    if name not in commands.choices:
        raise unknown("command", name, commands.choices)
    options, unrecognized = parser.parse_known_args([name, *argv[1:]])
    if unrecognized:  # The message should point to the help of the command that was chosen.
        commands.choices[name].error(f"unrecognized arguments: {' '.join(unrecognized)}")
    return options


def refuse_flags(options: argparse.Namespace, subject: str, *names: str) -> None:
    """Refuse any of these flags that the command line gives, since it has no effect on the `subject`."""
    for name in names:
        value = getattr(options, name)
        # The number 0 equals False, but `--task 0` is given.
        if value is not False and value not in (None, "", []):
            raise InputError(f"--{name.replace('_', '-')} has no effect on {subject}")


def task_number(options: argparse.Namespace) -> int | None:
    """Return an experiment's `--task`."""
    try:
        return None if options.task is None else int(options.task)
    except ValueError as error:
        raise InputError(f"--task takes the number of an experiment's task, not '{options.task}'") from error


def with_settings(options: argparse.Namespace, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of `--set` together with those of the `flags`. A flag wins, and a note says so."""
    for key in options.settings.keys() & flags.keys():
        log.info(f"--{key.replace('_', '-')} replaces the {key} of --set")
    return options.settings | flags


def _add_train(commands: Commands, prog: str) -> None:
    description = "Train one network on task after task, and measure what it forgets."
    parser = _command(commands, "train", description, prog=prog, epilog=EXAMPLES)
    for key, setting in FLAGS.items():
        flag = f"--{key.replace('_', '-')}"
        help = setting.help
        if setting.choices:
            help += f": {', '.join(setting.choices)}"
        if setting.default and key not in ("tasks", "epochs", "class_order"):  # Those depend on the benchmark.
            help += f" (default: {typed(setting.default).strip('[]')})"
        if setting.default is False:
            parser.add_argument(flag, action="store_const", const=True, help=help)
            continue
        metavar = METAVARS.get(key, "N" if isinstance(setting.default, int) else key[0].upper())
        if setting.is_list or setting.names_columns:
            parser.add_argument(flag, metavar=metavar, help=help, nargs="+", action="extend")
        elif key in NAME_AN_INPUT:
            parser.add_argument(flag, metavar=metavar, help=help)
        else:
            parser.add_argument(flag, metavar=metavar, help=help, action=StoreLast)
    _add_set(parser, "any other setting; a,b,c sweeps it and chooses on validation data")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the same settings as TOML; flags win")
    parser.add_argument(
        "--distributed",
        nargs="*",
        metavar="ADDRESS COUNT RANK",
        help="run on several hosts; under Slurm the three values can be left out",
    )
    parser.add_argument("--version", action="version", version=f"cl_jax {__version__}")


def _add_list(commands: Commands) -> None:
    description = "List the methods, the benchmarks, and the settings with their defaults."
    parser = _command(commands, "list", description)
    parser.add_argument("benchmark", nargs="?", default=FLAGS["benchmark"].default, help="whose defaults to show")
    _add_code(parser)


def _add_report(commands: Commands) -> None:
    parser = _command(commands, "report", "Write report.html, figures and tables from stored results.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: the first RUN_DIR")
    help = "the method from which differences are taken (default: sgd, or else the first)"
    parser.add_argument("--baseline", metavar="M", help=help)


def _add_learn(commands: Commands) -> None:
    description = "Learn every example of the sources. A new folder becomes a classifier, or a language model."
    parser = _folder_command(commands, "learn", description)
    parser.add_argument("sources", nargs="+", metavar="SRC", help="tables, folders of images by class, or .npz files")
    _add_reading(parser)
    _add_text(parser, "a table's column of texts; the others are then not read")
    parser.add_argument("--backbone", metavar="NAME", help="for texts or images; by default one is picked")
    parser.add_argument("--objective", type=str.lower, choices=["language"], help="begin a language model")
    parser.add_argument("--epochs", metavar="N", help="for a language model: the passes over these tasks")
    parser.add_argument("--max-steps", metavar="N", help="for a language model: the most steps on each source")
    parser.add_argument("--task", metavar="NAME", help="for a language model: the task to begin or to continue")
    help = "for a language model: examples to test on, in place of a part of the source. Repeat it for each source"
    parser.add_argument("--valid", action="append", metavar="FILE", help=help)
    parser.add_argument("--general", metavar="FILE", help=FLAGS["general"].help)
    parser.add_argument("--head", type=str.lower, metavar="NAME", help="ridge, ncm, slda, fecam or ranpac")
    parser.add_argument("--class-weight", choices=("balanced", "none"), help="balanced gives all classes one prior")
    help = "say what would be learned, and change nothing; a language model shows an example's scored tokens"
    parser.add_argument("--dry-run", action="store_true", help=help)
    _add_set(parser, "a setting for a new classifier, as in data.ignore=[name]")
    parser.add_argument("--augment", nargs="+", metavar="NAME", help="an experiment's, if it names your own code")
    _add_code(parser)


def _add_predict(commands: Commands) -> None:
    description = "Predict with a classifier or a run's last finished task, and print a CSV."
    parser = _folder_command(commands, "predict", description)
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="images, folders, tables, .npy or .npz")
    parser.add_argument("--keep", metavar="COLUMN", help="copy these of a table to the output", **SEVERAL)
    _add_text(parser, "the column of texts or prompts, if it has another name than in training")
    parser.add_argument("--encoding", metavar="NAME", help=FLAGS["encoding"].help)
    parser.add_argument("--unknown", action="store_true", help="decline inputs that are unlike every known class")
    help = "like --unknown, with the share of known inputs that may be declined (default: 0.05)"
    parser.add_argument("--decline", type=float, metavar="SHARE", help=help)
    parser.add_argument("--top", type=int, default=1, metavar="K", help="give the K likeliest classes")
    _add_choice_of_model(parser)


def _add_evaluate(commands: Commands) -> None:
    description = "Score a classifier or a language model on examples, which it does not learn."
    parser = _folder_command(commands, "evaluate", description)
    parser.add_argument("source", metavar="SRC")
    _add_reading(parser)
    _add_text(parser, "the column of texts or prompts, if it has another name than in training")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    parser.add_argument("--task", metavar="NAME", help="for a language model: a task's name, base, or merged")
    for flag, side in {"--min": "below", "--max": "above"}.items():
        help = f"exit with 1 if a figure, such as accuracy, exact or loss, is {side} this"
        parser.add_argument(flag, action="append", default=[], metavar="FIGURE=NUMBER", help=help)
    help = "write a page with the worst mistakes (default: report.html)"
    parser.add_argument("--report", nargs="?", const=Path("report.html"), type=Path, metavar="FILE", help=help)


def _add_changes(commands: Commands) -> None:
    description = "Remove examples that a classifier has learned, from all its versions."
    forget = _folder_command(commands, "forget", description)
    forget.add_argument("sources", nargs="+", metavar="SRC", help="the examples, with the labels that they have")
    _add_reading(forget)
    _add_text(forget, "the column of texts, if it has another name than in training")

    description = "Rename, merge or drop a classifier's classes, or drop a language model's tasks."
    edit = _folder_command(commands, "edit", description)
    edit.add_argument("--rename", metavar="OLD=NEW", help="an existing name merges the two", **SEVERAL)
    edit.add_argument("--drop", metavar="NAME", help="take this class or task out", **SEVERAL)
    edit.add_argument("--erase", action="store_true", help="for a language model: keep no version that has the task")

    _folder_command(commands, "history", "List the changes to a classifier or a language model.")

    undo = _folder_command(commands, "undo", "Take back the last change to a model.")
    undo.add_argument("--past-forget", action="store_true", help="take back the change before a forget")


def _add_export(commands: Commands) -> None:
    description = (
        "Write a classifier, or a run's last finished model, as one ONNX file, or a language model as a PEFT folder."
    )
    parser = _folder_command(commands, "export", description)
    parser.add_argument("file", type=Path, metavar="OUT", help="FILE.onnx, or a language model's folder")
    parser.add_argument("--rank", type=int, metavar="R", help="for a language model: the adapter's highest rank")
    help = "for a language model: the examples of each source on which a merge trains once more; 0 is none"
    parser.add_argument("--refit", type=int, metavar="N", help=help)
    parser.add_argument("--merged", action="store_true", help="for a language model: a whole model for transformers")
    parser.add_argument("--no-novelty", action="store_true", help="for an ONNX file: leave out the output `novelty`")
    _add_choice_of_model(parser)


def _command(commands: Commands, name: str, description: str, **options: Any) -> Parser:
    parser = commands.add_parser(name, description=description, **options)
    parser.set_defaults(set=[])
    return parser


def _folder_command(commands: Commands, name: str, description: str) -> Parser:
    parser = _command(commands, name, description)
    parser.add_argument("run", type=_folder, metavar="FOLDER")
    return parser


def _folder(text: str) -> Path:
    try:
        with suppress(FileNotFoundError):
            Path(text).expanduser().stat()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot use {text}: {error.strerror}") from error
    return Path(text).expanduser()


def _add_set(parser: Parser, help: str) -> None:
    parser.add_argument("--set", metavar="KEY=VALUE", help=help, **SEVERAL)


def _add_text(parser: Parser, help: str) -> None:
    """Each `--text` takes one name, so that the sources may follow it."""
    parser.add_argument("--text", action="append", metavar="COLUMN", help=f"{help}. Repeat it to read several as one")


def _add_code(parser: Parser) -> None:
    parser.add_argument("--method", default="", metavar="M", help="a method with your own module:Class in it")
    parser.add_argument("--model", default="", metavar="NAME", help="your own model, as module:Name")


def _add_reading(parser: Parser) -> None:
    parser.add_argument(
        "--label", metavar="COLUMN", help="a table's column of classes or completions; it is remembered"
    )
    parser.add_argument("--encoding", metavar="NAME", help=FLAGS["encoding"].help)


def _add_choice_of_model(parser: Parser) -> None:
    help = "the inputs' task: an experiment's number from 0; a language model's name, base, or merged"
    parser.add_argument("--task", metavar="TASK", help=help)
    parser.add_argument("--seed", type=int, metavar="S", help="which seed's network (default: the first)")
    _add_code(parser)
    _add_set(parser, "a setting that acts only after training, as in imm.alphas=[0.3,0.7]")
