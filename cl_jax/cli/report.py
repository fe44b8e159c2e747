"""The `report` command, which compares stored runs."""

import argparse


def report(options: argparse.Namespace) -> None:
    """Write the report, by default into the first run's folder, and print its path."""
    # These import JAX and Matplotlib, which the classifier's other commands should not wait for.
    from cl_jax.methods.names import method_name, method_title
    from cl_jax.report.comparison import write_report

    out = options.out or options.runs[0]
    print(write_report(options.runs, out, method_title, method_name(options.baseline or "")))
