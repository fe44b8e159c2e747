"""Compares each backbone's features with those of its publisher's code, on a photo or on several texts.

The publishers' code needs its own environment:
    python -m venv ../publishers && ../publishers/bin/pip install torchvision timm sentence-transformers
"""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

IMAGE_MODELS = ("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50", "timm/resnet18.a1_in1k")
TEXT_MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
)
TEXTS = {
    "short": "Where is my parcel?",
    "long": "The café's invoice (no. 17) was PAID twice. " * 60,
    "not English": "Größere Änderungen kosten 5 €. Где моя посылка? 荷物はどこですか。🙂",
    "empty": "",
    "spaces and special tokens": "  two\n\nlines\t<pad> and <mask> [SEP] ",
}


def theirs(name: str, photo: np.ndarray) -> np.ndarray:
    """Return the publisher's features, with a row for the photo or for each text."""
    import torch
    from PIL import Image

    if name in TEXT_MODELS:
        from sentence_transformers import SentenceTransformer

        model = SentenceTransformer(name)
        return np.stack([model.encode(text) for text in TEXTS.values()])
    with torch.no_grad():
        if name.startswith("timm/"):
            import timm

            model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            return model(transform(Image.fromarray(photo))[None]).numpy()
        from transformers import AutoImageProcessor, AutoModel

        pixels = AutoImageProcessor.from_pretrained(name, use_fast=False)(Image.fromarray(photo), return_tensors="pt")
        outputs = AutoModel.from_pretrained(name).eval()(**pixels)
        return (outputs.pooler_output if "resnet" in name else outputs.last_hidden_state[:, 0]).numpy().reshape(1, -1)


def compare(name: str, python: str) -> dict[str, Any]:
    """Return the relative distances from the publisher's features, and the largest of those for the first input."""
    from sklearn.datasets import load_sample_image

    from cl_jax.pretrained.backbone import load_backbone

    photo = load_sample_image("china.jpg")
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "photo.npy"), photo)
        subprocess.run([python, __file__, "--theirs", name, folder], check=True)
        expected = np.load(Path(folder, "features.npy"))

    def distance(features: Any, row: int = 0) -> float:
        return float(f"{np.linalg.norm(features[0] - expected[row]) / np.linalg.norm(expected[row]):.1e}")

    backbone = load_backbone(name, crop=True)
    examples = TEXTS if backbone.reads_text else {"photo": photo}
    inputs = [backbone.preprocessing.fitted(example)[None] for example in examples.values()]
    distances = {key: distance(backbone.features(inputs[row]), row) for row, key in enumerate(examples)}
    if not backbone.reads_text:
        distances["resized in JAX"] = distance(
            backbone.features(backbone.preprocessing.fitted_in_jax(photo[None] * 1.0))
        )
    distances["bfloat16"] = distance(dataclasses.replace(backbone, precision="bfloat16").features(inputs[0]))
    largest = {str(index): round(float(expected[0, index]), 4) for index in expected[0].argsort()[-4:]}
    return {"distances": distances, "their largest features": largest}


def main() -> None:
    from experiments.harness import Experiment, parser

    arguments = parser(__doc__)
    arguments.add_argument("python", help="a Python that has the publishers' libraries")
    python = arguments.parse_args().python
    experiment = Experiment("publishers")
    for name in (*IMAGE_MODELS, *TEXT_MODELS):
        print(name, experiment.cell(name, compare, python)["distances"])


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--theirs", name, folder]:
            np.save(Path(folder, "features.npy"), theirs(name, np.load(Path(folder, "photo.npy"))))
        case _:
            main()
