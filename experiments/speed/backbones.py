"""Images or texts a second through each backbone, and what `learn` takes beyond its features."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cl_jax.data.readers.images import Decoder
from cl_jax.pretrained.backbone import load_backbone
from cl_jax.pretrained.encoder import Encoder
from experiments.speed.steps import own_measure, peer_measure
from experiments.speed.timing import alternate

NAMES = ("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50", "timm/resnet18.a1_in1k")
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BESIDE_ONNX = (NAMES[0], TEXT_MODEL)
TEXTS = 32
TOKENS = 32


def our_features(model: str) -> Callable[[], float]:
    backbone = load_backbone(model, False)
    size = backbone.batch_size
    images = np.zeros((1, size, 224, 224, 3), np.uint8)
    texts = np.ones((TEXTS // size, size, TOKENS), np.int32)
    batches = texts if backbone.reads_text else images

    def seconds() -> float:
        started = time.perf_counter()
        for batch in batches:
            backbone.features(batch).block_until_ready()
        return (time.perf_counter() - started) / (size * len(batches))

    return seconds


def compare_features(name: str, model: str, pythons: Any, rounds: int) -> dict[str, Any]:
    """Seconds an example. The peers take 8 images or 32 texts at a time, with channels last for a ResNet."""
    others = {"peer": peer_measure(pythons.peer_python, "features", model)}
    if model in BESIDE_ONNX:
        others["onnx"] = peer_measure(pythons.peer_python, "onnx", model)
        others["newest"] = own_measure(pythons.newest_python, "features", model)
    with ExitStack() as running:
        sides = {side: running.enter_context(process) for side, process in others.items()}
        return alternate(rounds, **sides, ours=our_features(model))


def learn_a_class(name: str) -> dict[str, float]:
    """Of 200 pictures of noise, which no cache has. A new class widens the head, so nothing compiled is reused."""
    random = np.random.default_rng()
    with tempfile.TemporaryDirectory() as folder:
        for place, count in {"jan/a": 10, "jan/b": 10, "feb/c": 200}.items():
            Path(folder, place).mkdir(parents=True)
            for number in range(count):
                pixels = random.integers(256, size=(30, 40, 3), dtype=np.uint8)
                Image.fromarray(pixels).resize((640, 480)).save(f"{folder}/{place}/{number}.jpg")
        fresh = {
            "env": os.environ
            | {"JAX_COMPILATION_CACHE_DIR": f"{folder}/compiled", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        }
        command = [sys.executable, "run.py"]
        run = f"{folder}/run"
        subprocess.run(
            [*command, "--backbone", NAMES[0], "--data", f"{folder}/jan", "--out", run],
            check=True,
            capture_output=True,
            **fresh,
        )
        encoder = Encoder(load_backbone(NAMES[0], False))
        started = time.perf_counter()
        encoder.encode("feb", sorted(Path(folder, "feb").rglob("*.jpg")), Decoder())
        features = time.perf_counter() - started
        started = time.perf_counter()
        subprocess.run([*command, "learn", run, f"{folder}/feb"], check=True, capture_output=True, **fresh)
        return {"features": features, "rest": time.perf_counter() - started}
