"""Compares each backbone's features with those of its publisher's code, on a photo or a text.

The publishers' code needs its own environment:
    python -m venv ../publishers && ../publishers/bin/pip install torchvision timm sentence-transformers
"""

import dataclasses
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

NAMES = ("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50", "timm/resnet18.a1_in1k")
ENCODER, TEXT = "sentence-transformers/all-MiniLM-L6-v2", "The café's invoice (no. 17) was PAID twice. " * 30


def theirs(name: str, photo: np.ndarray) -> np.ndarray:
    import torch
    from PIL import Image

    if name == ENCODER:
        from sentence_transformers import SentenceTransformer

        return SentenceTransformer(name).encode(TEXT)
    with torch.no_grad():
        if name.startswith("timm/"):
            import timm

            model = timm.create_model(f"hf_hub:{name}", pretrained=True, num_classes=0).eval()
            transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
            return model(transform(Image.fromarray(photo))[None])[0].numpy()
        from transformers import AutoImageProcessor, AutoModel

        pixels = AutoImageProcessor.from_pretrained(name, use_fast=False)(Image.fromarray(photo), return_tensors="pt")
        outputs = AutoModel.from_pretrained(name).eval()(**pixels)
        return (outputs.pooler_output if "resnet" in name else outputs.last_hidden_state[:, 0]).numpy().ravel()


def compare(python: str) -> None:
    from sklearn.datasets import load_sample_image

    from cl_jax.backbones.backbone import load_backbone

    photo = load_sample_image("china.jpg")
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "photo.npy"), photo)
        subprocess.run([python, __file__, "--theirs", folder], check=True)
        for name, expected in np.load(Path(folder, "features.npz")).items():
            backbone = load_backbone(name, crop=True)
            own = backbone.preprocessing
            fitted = {"distance": own.fitted(TEXT if backbone.reads_text else photo)[None]}
            fitted |= {} if backbone.reads_text else {"resized in JAX": own.fitted_in_jax(photo[None] * 1.0)}
            found = {key: backbone.features(x)[0] for key, x in fitted.items()}
            found["bfloat16"] = dataclasses.replace(backbone, precision="bfloat16").features(fitted["distance"])[0]
            errors = {key: np.linalg.norm(x - expected) / np.linalg.norm(expected) for key, x in found.items()}
            print(f"{name}, relative: " + "; ".join(f"{key} {error:.1e}" for key, error in errors.items()))
            print(
                f"  their largest features: { {int(i): round(float(expected[i]), 3) for i in expected.argsort()[-4:]} }"
            )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--theirs":
        photo = np.load(Path(sys.argv[2], "photo.npy"))
        np.savez(Path(sys.argv[2], "features.npz"), **{name: theirs(name, photo) for name in (*NAMES, ENCODER)})
    elif len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        compare(sys.argv[1])
    else:
        sys.exit(f"{__doc__}    python -m experiments.publishers ../publishers/bin/python")
