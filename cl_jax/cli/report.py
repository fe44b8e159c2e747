"""The `report` command, which compares stored runs."""

import argparse

from cl_jax.report.comparison import write_report


def report(options: argparse.Namespace) -> None:
    """Write the report, by default into the first run's folder, and print its path."""
    print(write_report(options.runs, options.out or options.runs[0]))
