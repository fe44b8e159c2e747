"""Images a second through each backbone, and what `learn` takes beyond its features."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cl_jax.backbones.backbone import load_backbone
from cl_jax.backbones.encoder import Encoder
from cl_jax.data.readers.images import Decoder
from experiments.speed.steps import alternate, peer_measure

NAMES = ("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50", "timm/resnet18.a1_in1k")


def compare_features(name: str, model: str, peer_python: str, rounds: int) -> dict[str, Any]:
    """Seconds an image. PyTorch takes eight at a time, with channels last for a ResNet."""
    backbone = load_backbone(model, False)
    images = np.zeros((backbone.batch_size, 224, 224, 3), np.uint8)

    def ours() -> float:
        started = time.perf_counter()
        backbone.features(images).block_until_ready()
        return (time.perf_counter() - started) / len(images)

    with peer_measure(peer_python, "features", model) as peer:
        return alternate(rounds, peer=peer, ours=ours)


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
        command, run = [sys.executable, "run.py"], f"{folder}/run"
        subprocess.run(
            [*command, "--backbone", NAMES[0], "--data", f"{folder}/jan", "--out", run],
            check=True,
            capture_output=True,
            **fresh,
        )
        encoder, started = Encoder(load_backbone(NAMES[0], False)), time.perf_counter()
        encoder.encode("feb", sorted(Path(folder, "feb").rglob("*.jpg")), Decoder())
        features, started = time.perf_counter() - started, time.perf_counter()
        subprocess.run([*command, "learn", run, f"{folder}/feb"], check=True, capture_output=True, **fresh)
        return {"features": features, "rest": time.perf_counter() - started}
