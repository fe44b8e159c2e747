"""Checks the main paths on this machine's device against its CPU, and times them. It needs no data and no download.

Each path runs on synthetic inputs and random weights. The CPU's results come from a second process, because the
library picks its convolutions and loops by the backend. The exit status is 1 if a path disagrees.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import cl_jax
from cl_jax.core.composition import Combination
from cl_jax.core.objectives import LANGUAGE
from cl_jax.experiment.trials import run_stacked
from cl_jax.language.task_loop import take_step
from cl_jax.pretrained.blocks import as_bits
from cl_jax.pretrained.generation import generate
from cl_jax.pretrained.language_model import LanguageModel, Tokens
from cl_jax.pretrained.language_model_files import architecture_of
from cl_jax.report.tables import TextTable
from cl_jax.runtime.devices import Devices
from cl_jax.runtime.process import tune_process
from cl_jax.storage.files import write_json
from cl_jax.training.optimizer import Optimizer
from experiments.harness import make_job
from experiments.speed.steps import Stepper
from experiments.speed.timing import timed

# Rounding flips a few ReLUs and gates, each of which changes a gradient far more than the rounding itself.
TOLERANCE = 0.03
TIMED_SECONDS = 1.0
SEEDS = 4
TEXTS = 8
TOKENS = 32
# This is a fifth of SmolLM2-135M's depth, with a sixth of its vocabulary.
LLAMA = architecture_of(
    {"model_type": "llama", "num_hidden_layers": 6, "hidden_size": 576, "intermediate_size": 1536, "vocab_size": 8192}
    | {"num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
)


class Outcome(NamedTuple):
    values: np.ndarray  # These are compared between the devices.
    seconds: Callable[[], float]  # It does the work again, and says how long a step took.


def synthetic(count: int, *shape: int) -> dict[str, np.ndarray]:
    """Return noisy copies of one random example for each of ten classes. Images are bytes."""
    random = np.random.default_rng(0)
    labels = np.arange(count) % 10
    x = 128 + 20 * random.normal(size=(10, *shape))[labels] + 40 * random.normal(size=(count, *shape))
    x = x.clip(0, 255).astype(np.uint8) if len(shape) == 3 else np.float32(x / 128 - 1)
    return {"x_train": x, "y_train": labels, "x_test": x[:100], "y_test": labels[:100]}


def flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def stepper_of(method: str, settings: dict[str, Any], shape: tuple[int, ...]) -> Stepper:
    """An accelerator is timed on many steps a dispatch, as it trains. One step is enough to compare."""
    steps = 2 if jax.devices()[0].platform == "cpu" else 32
    job = make_job(method, settings | {"tasks": 2, "devices": 1}, synthetic(5000, *shape))
    return Stepper(job, steps)


def first_change(stepper: Stepper, fit: Any) -> np.ndarray:
    """Return what one step adds to the weights."""
    trainer, state, stage, chunk, rate = stepper.step_arguments()
    before = flat(state.learner.shared)
    stepper.state, _ = fit(trainer, state, stage, chunk._replace(length=np.int32(1)), rate)
    return flat(stepper.state.learner.shared) - before


def network_step(method: str, kind: str, batch_size: int) -> Outcome:
    stepper = stepper_of(method, {"model.kind": kind, "train.batch_size": batch_size}, (32, 32, 3))
    changes = []
    run_stacked([lambda fit: changes.append(first_change(stepper, fit))])
    return Outcome(changes[0], stepper.step_seconds)


def stacked_seeds() -> Outcome:
    steppers = [stepper_of("ewc_xda", {"seeds": seed}, (784,)) for seed in range(SEEDS)]
    changes = []
    run_stacked([lambda fit, own=own: changes.append(first_change(own, fit)) for own in steppers])

    def steps(stepper: Stepper, fit: Any) -> None:
        stepper.state, _ = jax.block_until_ready(fit(*stepper.step_arguments()))

    def seconds() -> float:
        started = time.perf_counter()
        run_stacked([partial(steps, own) for own in steppers])
        return (time.perf_counter() - started) / steppers[0].steps

    return Outcome(flat(changes), seconds)


def head(method: str, settings: dict[str, Any]) -> Outcome:
    """Learn a closed-form head, whose scores an experiment computes on the device. Its step is one whole task."""
    data = synthetic(2000, 384)
    settings = settings | {"scenario": "class", "tasks": 2, "reference": "none", "data.show_examples": True}

    def learn() -> tuple[np.ndarray, float]:
        with tempfile.TemporaryDirectory() as out, redirect_stderr(io.StringIO()):
            (cost,) = cl_jax.run(method, data=data, out=out, settings=settings, devices=1)["cost"]
            return np.asarray(cl_jax.load(out)(data["x_test"]).probabilities), cost["training_seconds"] / 2

    scores = np.log(learn()[0].clip(1e-30))  # The probabilities of such clear classes would agree whatever went wrong.
    return Outcome(scores - scores.mean(axis=1, keepdims=True), lambda: learn()[1])


def random_llama(precision: str) -> tuple[LanguageModel, Any]:
    """Return a model, and its base weights."""
    random = np.random.default_rng(0)

    def drawn(shapes: dict[str, tuple[int, ...]], *stack: int) -> dict[str, jax.Array]:
        weights = {}
        for name, shape in shapes.items():
            values = 0.03 * random.standard_normal((*stack, *shape), np.float32) + ("norm" in name)
            weights[name] = jnp.asarray(values, precision if len(shape) > 1 else "float32")
        return weights

    base = drawn(LLAMA.outer_shapes) | {"blocks": drawn(LLAMA.block_shapes, LLAMA.num_layers)}
    base["blocks"] = jax.tree.map(as_bits, base["blocks"])
    return LanguageModel(LLAMA, tuple(LLAMA.linear_layers), rank=16, start=0, adds_start=False), base


def random_ids(texts: int, tokens: int) -> np.ndarray:
    return np.random.default_rng(0).integers(LLAMA.vocab_size, size=(texts, tokens), dtype=np.int32)


def lora_step(texts: int = TEXTS, tokens: int = TOKENS, precision: str = "float32") -> Outcome:
    model, base = random_llama(precision)
    problem = cl_jax.Problem("domain", 0, 0, (), texts, objective=LANGUAGE)
    ids = random_ids(texts, tokens + 1)
    batch = cl_jax.Batch(Tokens.whole(ids[:, :-1]), ids[:, 1:], np.int32(0), np.ones(texts, np.float32))
    # Adam's first step is only the gradient's sign, which rounding flips.
    trainer = cl_jax.Trainer(Combination(), model, Optimizer(custom=optax.sgd(0.01)), problem)
    state = trainer.open_task(trainer.init(jax.random.key(0), batch.inputs, batch.labels), batch)
    (stage,) = trainer.stages(state, batch)
    before = flat(state.learner.shared)

    def seconds() -> float:
        nonlocal state
        started = time.perf_counter()
        state, _ = jax.block_until_ready(take_step(Devices(), trainer, base, state, stage, batch, np.float32(1)))
        return time.perf_counter() - started

    seconds()
    return Outcome(flat(state.learner.shared) - before, seconds)


def generation() -> Outcome:
    """Continue prompts through the cache. The tokens are given, because rounding could tip the choice of one."""
    model, base = random_llama("float32")
    ids = jnp.asarray(random_ids(TEXTS, 2 * TOKENS))

    def given_tokens(step: jax.Array, earlier: jax.Array, drawn: jax.Array) -> jax.Array:
        return jnp.where(drawn >= 0, ids[:, TOKENS + step], drawn)  # It reads `drawn`, so that the logits are timed.

    hidden = jax.jit(lambda base: generate(model, {}, base, ids[:, :TOKENS], TOKENS, steer=given_tokens).hidden)
    seconds = timed(lambda: hidden(base).block_until_ready())
    return Outcome(flat(hidden(base)), lambda: seconds() / TOKENS)


PATHS: dict[str, Callable[[], Outcome]] = {
    "alexnet": partial(network_step, "si_xda", "alexnet", 64),
    "resnet18_reduced": partial(network_step, "sgd", "resnet18_reduced", 20),
    "resnet18": partial(network_step, "sgd", "resnet18", 32),
    "stacked_seeds": stacked_seeds,
    # Each head gets one regulariser, because rounding could tip a choice between several.
    "ncm": partial(head, "ncm", {}),
    "slda": partial(head, "slda", {"slda.shrinkages": [0.1]}),
    "fecam": partial(head, "fecam", {"fecam.shrinkages": [1]}),
    "ranpac": partial(head, "ranpac", {"ranpac.width": 1000, "ranpac.ridges": [0.1]}),
    "lora": lora_step,
    "lora_bfloat16": partial(lora_step, precision="bfloat16"),
    "lora_long": partial(lora_step, texts=1, tokens=2100),  # Both its attention and its logits come in parts.
    "generation": generation,
}


def difference(values: np.ndarray, reference: np.ndarray) -> float | None:
    """Return the length of the difference as a share of the reference's, or None if that is not a number."""
    share = np.linalg.norm(np.subtract(values, reference, dtype=float)) / np.linalg.norm(np.float64(reference))
    return float(share) if np.isfinite(share) else None


def measure(name: str) -> tuple[np.ndarray, float]:
    """The values are taken at full precision, which a CPU always has, and the time at the device's default."""
    is_cpu = jax.devices()[0].platform == "cpu"
    with jax.default_matmul_precision(None if is_cpu else "highest"):
        outcome = PATHS[name]()
    outcome.seconds()  # This may compile.
    started = time.perf_counter()
    timings = [outcome.seconds()]
    while time.perf_counter() - started < TIMED_SECONDS:
        timings.append(outcome.seconds())
    return outcome.values, float(np.median(timings))


def on_the_cpu(names: list[str]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "experiments.accelerator", *names, "--values", f"{folder}/cpu.npz"]
        subprocess.run(command, env=os.environ | {"JAX_PLATFORMS": "cpu"}, check=True)
        return dict(np.load(f"{folder}/cpu.npz"))


def check(names: list[str], references: dict[str, np.ndarray]) -> dict[str, dict[str, Any]]:
    """A path that fails does not stop the others, because time on a device may be short."""
    figures = {}
    for name in names:
        try:
            values, seconds = measure(name)
        except Exception as error:
            figures[name] = {"agrees": False, "error": f"{type(error).__name__}: {error}"}
            continue
        share = difference(values, references[name])
        figures[name] = {"agrees": share is not None and share < TOLERANCE, "difference": share, "seconds": seconds}
    return figures


def row(name: str, found: dict[str, Any]) -> list[Any]:
    if "error" in found:
        return [name, found["error"], "", ""]
    share = "not a number" if found["difference"] is None else f"{found['difference']:.1e}"
    return [name, "yes" if found["agrees"] else "NO", share, f"{1e3 * found['seconds']:.3g}"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", nargs="*", metavar="PATH", help=f"some of {', '.join(PATHS)} (default: all)")
    parser.add_argument("--out", type=Path, help="the JSON file to write (default: runs/accelerator-DEVICE.json)")
    parser.add_argument("--values", help=argparse.SUPPRESS)
    options = parser.parse_args()
    started = time.perf_counter()
    if unknown := set(names := options.paths or list(PATHS)) - PATHS.keys():
        parser.error(f"there is no path '{min(unknown)}': choose from {', '.join(PATHS)}")
    tune_process()
    if options.values:
        np.savez(options.values, **{name: PATHS[name]().values for name in names})
        return 0
    figures = check(names, on_the_cpu(names))
    device = jax.devices()[0].device_kind
    out = options.out or Path("runs", f"accelerator-{re.sub(r'[^a-z0-9]+', '-', device.lower())}.json")
    seconds = time.perf_counter() - started
    write_json(out, {"device": device, "jax": jax.__version__, "seconds": seconds, "paths": figures})
    header = [f"on {device}", "agrees with the CPU", "relative difference", "ms a step"]
    print(TextTable(header, [row(*entry) for entry in figures.items()]).markdown())
    print(f"This took {seconds:.0f} s. The figures are in {out}.")
    return int(not all(found["agrees"] for found in figures.values()))


if __name__ == "__main__":
    sys.exit(main())
