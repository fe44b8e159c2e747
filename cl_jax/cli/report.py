"""The `report` command."""

import argparse

from cl_jax.report.page import write_report


def report(options: argparse.Namespace) -> None:
    print(write_report(options.runs, options.out or options.runs[0]))
