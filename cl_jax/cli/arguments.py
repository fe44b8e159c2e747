"""The command line's grammar. Values stay text here; `cl_jax.config` checks them as it checks a file's."""

import argparse
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from cl_jax import __version__
from cl_jax.config.parsing import typed
from cl_jax.config.schema import FLAGS
from cl_jax.errors import InputError

EXAMPLES = """\
examples:
  %(prog)s --method ewc_xda
  %(prog)s --method sgd ewc ewc_xda hat --seeds 0 1 2 --out runs/comparison
  %(prog)s --method ewc --set ewc.strength=10,100,1000
  %(prog)s --method er+ewc --data photos/ --tasks 5 --scenario class
  %(prog)s --method my_package:MAS+er --set mas.strength=1,10

other commands:
  %(prog)s list [BENCHMARK]             methods, benchmarks, settings and defaults
  %(prog)s report RUN_DIR...            tables, figures and report.html
  %(prog)s learn FOLDER SRC...          begin a classifier, or give it or a run more data
  %(prog)s predict FOLDER INPUT...      CSV on standard output
  %(prog)s evaluate FOLDER SRC          a classifier's accuracy on labelled data
  %(prog)s edit FOLDER --rename A=B     rename, merge or drop its classes
  %(prog)s forget FOLDER SRC...         remove examples that it has learned
  %(prog)s history FOLDER               list its changes; undo FOLDER takes back the last
  %(prog)s export FOLDER FILE.onnx      the model, to run without cl_jax

The same command resumes a run, or prints its results. More --tasks or --data continues it.
"""
METAVARS = {"data": "SRC", "data_dir": "DIR", "out": "DIR", "checkpoint_every": "S", "task_order": "I", "seeds": "S"}
METAVARS |= {"model": "NAME", "backbone": "NAME", "metric": "NAME", "label": "COLUMN", "text": "COLUMN"}
METAVARS |= {"task_sizes": "N", "augment": "NAME", "slurm": "KEY=VALUE", "encoding": "NAME"}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


def _parser(prog: str, description: str, epilog: str = "") -> Parser:
    style = argparse.RawDescriptionHelpFormatter
    return Parser(prog=prog, description=description, epilog=epilog, formatter_class=style, allow_abbrev=False)


def _add_set(parser: Parser, help: str) -> None:
    parser.add_argument("--set", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help=help)


def _add_code(parser: Parser) -> None:
    parser.add_argument("--method", default="", metavar="M", help="a method with your own module:Class in it")
    parser.add_argument("--model", default="", metavar="NAME", help="your own model, as module:Name")


def train_parser(prog: str) -> Parser:
    parser = _parser(prog, "Train one network on task after task, and measure what it forgets.", EXAMPLES)
    for key, setting in FLAGS.items():
        flag, choices = f"--{key.replace('_', '-')}", setting.choices
        help = setting.help + (f": {', '.join(choices)}" if choices else "")
        if setting.default and key not in ("tasks", "epochs", "class_order"):  # those depend on the benchmark
            help += f" (default: {typed(setting.default).strip('[]')})"
        if setting.default is False:
            parser.add_argument(flag, action="store_const", const=True, help=help)
            continue
        metavar = METAVARS.get(key, "N" if isinstance(setting.default, int) else key[0].upper())
        many = {"nargs": "+", "action": "extend"} if setting.is_list else {}
        parser.add_argument(flag, metavar=metavar, help=help, **many)  # type: ignore[arg-type]
    _add_set(parser, "any other setting; a,b,c sweeps it and chooses on validation data")
    parser.add_argument("--config", type=Path, metavar="FILE", help="the same settings as TOML; flags win")
    parser.add_argument(
        "--distributed",
        nargs="*",
        metavar="ADDRESS COUNT RANK",
        help="run on several hosts; under Slurm the three values can be left out",
    )
    parser.add_argument("--version", action="version", version=f"cl_jax {__version__}")
    return parser


def list_parser(prog: str) -> Parser:
    parser = _parser(f"{prog} list", "List the methods, the benchmarks, and the settings with their defaults.")
    parser.add_argument("benchmark", nargs="?", default=FLAGS["benchmark"].default, help="whose defaults to show")
    _add_code(parser)
    return parser


def report_parser(prog: str) -> Parser:
    parser = _parser(f"{prog} report", "Write report.html, figures and tables from stored results.")
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: the first RUN_DIR")
    return parser


def _folder(text: str) -> Path:
    try:
        with suppress(FileNotFoundError):
            Path(text).expanduser().stat()
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot use {text}: {error.strerror}") from error
    return Path(text).expanduser()


def _of_a_folder(prog: str, command: str, description: str) -> Parser:
    parser = _parser(f"{prog} {command}", description)
    parser.add_argument("run", type=_folder, metavar="FOLDER")
    return parser


def _add_reading(parser: Parser) -> None:
    parser.add_argument("--label", metavar="COLUMN", help="a table's column of classes; it is remembered")
    parser.add_argument("--encoding", metavar="NAME", help=FLAGS["encoding"].help)


def learn_parser(prog: str) -> Parser:
    parser = _of_a_folder(prog, "learn", "Learn every example of the sources. A new folder becomes a classifier.")
    parser.add_argument("sources", nargs="+", metavar="SRC", help="tables, folders of images by class, or .npz files")
    _add_reading(parser)
    parser.add_argument("--text", metavar="COLUMN", help="a table's column of texts; the others are then not read")
    parser.add_argument("--backbone", metavar="NAME", help="for texts or images; by default one is picked")
    parser.add_argument("--head", type=str.lower, metavar="NAME", help="ridge, ncm, slda, fecam or ranpac")
    parser.add_argument("--class-weight", choices=("balanced", "none"), help="balanced gives all classes one prior")
    _add_set(parser, "a setting for a new classifier, as in data.ignore=[name]")
    parser.add_argument("--augment", nargs="+", metavar="NAME", help="an experiment's, if it names your own code")
    _add_code(parser)
    return parser


def evaluate_parser(prog: str) -> Parser:
    parser = _of_a_folder(prog, "evaluate", "Score a classifier on labelled examples. It does not learn them.")
    parser.add_argument("source", metavar="SRC")
    _add_reading(parser)
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    help = "write a page with the worst mistakes (default: report.html)"
    parser.add_argument("--report", nargs="?", const=Path("report.html"), type=Path, metavar="FILE", help=help)
    return parser


def change_parser(prog: str, command: str) -> Parser:
    descriptions = {
        "forget": "Remove examples that a classifier has learned, from all its versions.",
        "edit": "Rename, merge or drop a classifier's classes.",
        "history": "List the changes to a classifier.",
        "undo": "Take back the last change to a classifier.",
    }
    parser = _of_a_folder(prog, command, descriptions[command])
    several: Any = {"nargs": "+", "action": "extend", "default": []}
    if command == "forget":
        parser.add_argument("sources", nargs="+", metavar="SRC", help="the examples, with the labels that they have")
        _add_reading(parser)
    elif command == "edit":
        parser.add_argument("--rename", metavar="OLD=NEW", help="an existing name merges the two", **several)
        parser.add_argument("--drop", metavar="CLASS", help="stop predicting it", **several)
    elif command == "undo":
        parser.add_argument("--past-forget", action="store_true", help="take back the change before a forget")
    return parser


def predict_parser(prog: str) -> Parser:
    parser = _of_a_folder(prog, "predict", "Predict with a classifier or a run's last finished task, and print a CSV.")
    parser.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="images, folders, tables, .npy or .npz")
    parser.add_argument(
        "--keep", nargs="+", action="extend", default=[], metavar="COLUMN", help="copy these of a table to the output"
    )
    parser.add_argument("--encoding", metavar="NAME", help=FLAGS["encoding"].help)
    parser.add_argument("--unknown", action="store_true", help="decline inputs that are unlike every known class")
    help = "like --unknown, with the share of known inputs that may be declined (default: 0.05)"
    parser.add_argument("--decline", type=float, metavar="SHARE", help=help)
    parser.add_argument("--top", type=int, default=1, metavar="K", help="give the K likeliest classes")
    return _of_a_model(parser)


def export_parser(prog: str) -> Parser:
    parser = _of_a_folder(prog, "export", "Write a classifier, or a run's last finished model, as one ONNX file.")
    parser.add_argument("file", type=Path, metavar="FILE.onnx")
    return _of_a_model(parser)


def _of_a_model(parser: Parser) -> Parser:
    parser.add_argument("--task", type=int, metavar="K", help="the inputs' task, counted from 0")
    parser.add_argument("--seed", type=int, metavar="S", help="which seed's network (default: the first)")
    _add_code(parser)
    _add_set(parser, "a setting that acts only after training, as in imm.alphas=[0.3,0.7]")
    return parser
