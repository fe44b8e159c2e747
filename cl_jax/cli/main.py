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

from cl_jax.cli.arguments import parse_arguments
from cl_jax.config.code import is_code
from cl_jax.config.parsing import CODE_FLAGS, parse_assignments
from cl_jax.errors import InputError, Interrupted, RunError
from cl_jax.storage.folder import open_folder


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(100_000)  # Importing and tracing make many objects that all stay alive.
    status = execute(sys.argv[1:], "python run.py" if Path(sys.argv[0]).name == "run.py" else "cl-jax")
    gc.freeze()  # Python would otherwise spend half a second collecting JAX's objects on its way out.
    sys.exit(status)


def execute(argv: list[str], prog: str = "cl-jax") -> int:
    """Run one command line, and return its exit status."""
    log, handler = logging.getLogger("cl_jax"), _Notes()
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
    """A language model's folder has handlers of its own."""
    if not hasattr(options, "run") or open_folder(options.run).product != "language":
        return options.handler
    if options.command not in ("learn", "predict", "evaluate", "export"):
        raise InputError(f"{options.run} holds a language model, which takes only learn, predict, evaluate and export")
    return f"cl_jax.cli.language:{options.command}"


def _terminate(signal_number: int, frame: Any) -> None:
    raise Interrupted(signal_number)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"{'warning' if record.levelno > logging.INFO else 'note'}: {record.getMessage()}", file=sys.stderr)
