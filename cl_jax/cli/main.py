"""Dispatches the commands, and turns errors into one message and an exit status."""

import gc
import logging
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

from cl_jax.cli import arguments
from cl_jax.config.code import is_code
from cl_jax.config.parsing import CODE_FLAGS, parse_assignments
from cl_jax.config.schema import FLAGS
from cl_jax.errors import InputError, Interrupted, RunError, unknown

COMMANDS = ("list", "report", "predict", "learn", "export", "evaluate", "forget", "edit", "history", "undo")


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(100_000)  # importing and tracing make many objects that all stay alive
    status = execute(sys.argv[1:], "python run.py" if Path(sys.argv[0]).name == "run.py" else "cl-jax")
    gc.freeze()  # or Python spends half a second collecting JAX's objects on its way out
    sys.exit(status)


def execute(argv: list[str], prog: str = "cl-jax") -> int:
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
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    finally:
        log.removeHandler(handler)
    return 0


def _dispatch(argv: list[str], prog: str) -> None:
    """Each command imports what it needs, so that help, lists and most errors come without waiting for JAX."""
    command = argv[0].lower() if argv and not argv[0].startswith("-") else None
    if command == "list":
        from cl_jax.cli.listing import print_lists

        options = _parsed(arguments.list_parser(prog), argv[1:])
        print_lists(options.benchmark, options.method, options.model)
    elif command == "report":
        options = arguments.report_parser(prog).parse_args(argv[1:])
        from cl_jax.report.page import write_report

        print(write_report(options.runs, options.out or options.runs[0]))
    elif command == "predict":
        options = _parsed(arguments.predict_parser(prog), argv[1:])
        from cl_jax.cli.predict import print_predictions

        print_predictions(options, parse_assignments(options.set))
    elif command == "export":
        options = _parsed(arguments.export_parser(prog), argv[1:])
        from cl_jax.cli.export import export

        export(options, parse_assignments(options.set))
    elif command == "learn":
        options = _parsed(arguments.learn_parser(prog), argv[1:])
        from cl_jax.cli.classifier_commands import learn

        learn(options, parse_assignments(options.set))
    elif command == "evaluate":
        options = arguments.evaluate_parser(prog).parse_args(argv[1:])
        from cl_jax.cli.evaluate import evaluate

        evaluate(options)
    elif command in ("forget", "edit", "history", "undo"):
        options = arguments.change_parser(prog, command).parse_args(argv[1:])
        from cl_jax.cli import classifier_commands as commands

        {"forget": commands.forget, "edit": commands.edit, "history": commands.print_history, "undo": commands.undo}[
            command
        ](options)
    elif command:
        raise unknown("command", command, COMMANDS)
    else:
        options = _parsed(arguments.train_parser(prog), argv)
        flags = {key: value for key in FLAGS if (value := getattr(options, key)) is not None}
        from cl_jax.cli.train import train
        from cl_jax.experiment.request.making import make_request

        train(make_request(parse_assignments(options.set) | flags, options.config), options.distributed)


def _parsed(parser: arguments.Parser, argv: list[str]) -> Any:
    """Code that the command names may lie in the working folder. That comes last, so that it shadows no library."""
    options = parser.parse_args(argv)
    if any(is_code(str(getattr(options, flag, ""))) for flag in CODE_FLAGS):
        sys.path.append(str(Path.cwd()))
    return options


def _terminate(signal_number: int, frame: Any) -> None:
    raise Interrupted(signal_number)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"{'warning' if record.levelno > logging.INFO else 'note'}: {record.getMessage()}", file=sys.stderr)
