"""Where a training step's time goes, by kind of operation. It keeps to one core, where no two operations overlap."""

import os
import re
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import jax

from cl_jax.report.tables import Number, TextTable
from experiments.harness import Experiment, parser
from experiments.speed.steps import RESNETS, STEPS, Stepper

MNIST = {"benchmark": "split_mnist", "scenario": "domain", "data.classes_per_task": 2}
CASES = {
    "si_xda": ("si_xda", {}),
    "ewc": ("ewc", {}),
    "resnet": ("sgd", RESNETS["reduced"][0]),
    "split_mnist": ("ewc", MNIST),
    "digits": ("ewc_xda", {"benchmark": "permuted_digits", "data.classes_per_task": 0}),
}
KINDS = (
    "matrix products",
    "Winograd's transforms",
    "passes over the weights",
    "moving patches",
    "dropout and pooling",
    "normalisation, gate, bias and the rest",
)


def kind_of(name: str, line: str, weights: set[tuple[int, ...]]) -> str:
    found = re.match(r"\(?(\w+)\[([\d,]*)\]", line)
    dtype, shape = (found[1], tuple(map(int, filter(None, found[2].split(","))))) if found else ("", ())
    if name.startswith("dot") or (name.startswith("ynn") and "dot_general" in line):
        return KINDS[len(shape) == 2 and shape[0] in (9, 36)]
    if re.search(r"jit\(_(for|back)ward\)", line):
        return KINDS[1]
    if shape in weights:
        return KINDS[2]
    if dtype == "s8" or re.search("maximum_maximum|pad_select|/cond/", name + line):
        return KINDS[4]
    return KINDS[3] if re.search("concatenate|slice|gather|scatter|transpose|copy|pad", name) else KINDS[5]


def profile(name: str, method: str, settings: dict[str, Any], data_dir: str) -> dict[str, float]:
    """Milliseconds a step."""
    stepper = Stepper.on_cifar(method, data_dir, settings)
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    lines = dict(re.findall(r"%([\w.-]+) = (.*)", stepper.compiled_text()))
    weights = {leaf.shape for leaf in jax.tree.leaves(stepper.state.learner.shared) if leaf.ndim > 1}
    stepper.step_seconds()
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            stepper.step_seconds()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    events = sorted((e.start_ns, e.name) for plane in trace.planes for line in plane.lines for e in line.events)
    starts = {}
    totals = Counter(dict.fromkeys(KINDS, 0.0))
    for time, event in events:
        operation = event.removeprefix("end: ")
        if operation in lines and not operation.startswith(("while", "cond", "call")):
            if event == operation:
                starts[operation] = time
            else:
                totals[kind_of(operation, lines[operation], weights)] += (time - starts[operation]) / STEPS / 1e6
    return dict(totals)


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    experiment = Experiment("speed", parser(__doc__).parse_args().data_dir)
    cells = [experiment.cell(f"profile/{name}", profile, *case, experiment.data_dir) for name, case in CASES.items()]
    rows: Any = [[kind, *(Number(100 * cell[kind] / sum(cell.values()), digits=0) for cell in cells)] for kind in KINDS]
    rows.append(["ms a step, on one core", *(Number(sum(cell.values())) for cell in cells)])
    print(TextTable(["share (%)", *CASES], rows).markdown())
