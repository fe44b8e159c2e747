"""The entry point. It runs a command, and turns errors into one message and an exit status."""

import argparse
import gc
import logging
import os
import pkgutil
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from cl_jax.cli.arguments import parse_arguments, refuse_flags
from cl_jax.config.code import is_code
from cl_jax.config.parsing import CODE_FLAGS, parse_assignments
from cl_jax.errors import InputError, Interrupted, RunError

# Only the chosen handler is imported, so that help and the commands that need no JAX do not wait for it.
WITHOUT_FOLDER = {"train": "train:train", "list": "listing:print_lists"}
HANDLERS = {
    "experiment": {
        "learn": "experiment:learn",
        "predict": "experiment:predict",
        "report": "report:report",
        "export": "export:export",
    },
    "classifier": {
        "learn": "classifier:learn",
        "predict": "classifier:predict",
        "evaluate": "classifier:evaluate",
        "forget": "classifier:forget",
        "edit": "classifier:edit",
        "history": "classifier:history",
        "undo": "classifier:undo",
        "report": "classifier:report",
        "export": "export:export",
    },
    "language": {
        "learn": "language:learn",
        "predict": "language:predict",
        "evaluate": "language:evaluate",
        "edit": "language:edit",
        "history": "language:history",
        "undo": "language:undo",
        "report": "language:report",
        "export": "language:export",
    },
}
LANGUAGE_FLAGS = ("objective", "epochs", "max_steps", "task", "valid", "general")  # `learn` has these.


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(100_000)  # Importing and tracing make many objects that all stay alive.
    program = "python run.py" if Path(sys.argv[0]).name == "run.py" else "cl-jax"
    status = execute(sys.argv[1:], program)
    gc.freeze()  # Python would otherwise spend half a second collecting JAX's objects on its way out.
    sys.exit(status)


def execute(argv: list[str], prog: str = "cl-jax") -> int:
    """Run one command line, and return its exit status."""
    log = logging.getLogger("cl_jax")
    handler = _Notes()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        _dispatch(argv, prog)
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as interruption:
        print("interrupted; run the same command to go on", file=sys.stderr)
        return 128 + (interruption.signal_number if isinstance(interruption, Interrupted) else signal.SIGINT)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    finally:
        log.removeHandler(handler)
    return 0


def _dispatch(argv: list[str], prog: str) -> None:
    options = parse_arguments(argv, prog)
    options.settings = parse_assignments(options.set)
    if any(is_code(str(getattr(options, flag, ""))) for flag in CODE_FLAGS):
        # Code that the command names may lie in the working folder. It comes last, so that it shadows no library.
        sys.path.append(str(Path.cwd()))
    pkgutil.resolve_name(_handler(options))(options)


def _handler(options: argparse.Namespace) -> str:
    """Return the name of the function that runs the command on the folder's product."""
    if options.command in WITHOUT_FOLDER:
        return f"cl_jax.cli.{WITHOUT_FOLDER[options.command]}"
    product = _product(options)
    return f"cl_jax.cli.{HANDLERS[product][options.command]}"


def _product(options: argparse.Namespace) -> str:
    """Return the product that the command's folder holds, or that the command will begin there."""
    # These import NumPy, for which help and a misspelt command should not wait.
    from cl_jax.storage.folder import PRODUCT_NAMES, open_folder
    from cl_jax.storage.migrations.classifier import can_convert

    command = options.command
    path = options.runs[0] if command == "report" else options.run
    product = open_folder(path).product
    if command == "learn" and not product and options.objective:
        return "language"
    if product == "language":
        if command not in HANDLERS[product]:
            raise InputError(f"{path} holds {PRODUCT_NAMES[product]}, which takes only {', '.join(HANDLERS[product])}")
        return product
    if command == "learn":
        refuse_flags(options, PRODUCT_NAMES[product or "classifier"], *LANGUAGE_FLAGS)
        return "experiment" if product == "experiment" and not can_convert(path) else "classifier"
    if command in HANDLERS["experiment"]:
        return product or "experiment"  # Each method of a comparison has a folder with no manifest of its own.
    return "classifier"  # Its other commands say why an experiment or an empty folder cannot take them.


def _terminate(signal_number: int, frame: Any) -> None:
    raise Interrupted(signal_number)


class _Notes(logging.Handler):
    """A handler that prints the library's messages as notes and warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        print(f"{'warning' if record.levelno > logging.INFO else 'note'}: {record.getMessage()}", file=sys.stderr)
