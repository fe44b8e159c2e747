"""Compares each backbone's features with those of its publisher's code, on a photo that scikit-learn bundles.

The publishers' code needs its own environment:
    python -m venv ../publishers && ../publishers/bin/pip install torch torchvision transformers timm pillow
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

NAMES = ("facebook/dinov2-small", "google/vit-base-patch16-224", "microsoft/resnet-50", "timm/resnet18.a1_in1k")


def theirs(name: str, photo: np.ndarray) -> np.ndarray:
    import torch
    from PIL import Image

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
            fitted = (
                backbone.preprocessing.fitted(photo)[None],
                backbone.preprocessing.fitted_in_jax(photo[None] * 1.0),
            )
            errors = [np.linalg.norm(backbone.features(x)[0] - expected) / np.linalg.norm(expected) for x in fitted]
            print(f"{name}: relative distance {errors[0]:.1e}; resized in JAX, {errors[1]:.1e}")
            print(
                f"  their largest features: { {int(i): round(float(expected[i]), 3) for i in expected.argsort()[-4:]} }"
            )


if __name__ == "__main__":
    if len(sys.argv) == 3 and sys.argv[1] == "--theirs":
        photo = np.load(Path(sys.argv[2], "photo.npy"))
        np.savez(Path(sys.argv[2], "features.npz"), **{name: theirs(name, photo) for name in NAMES})
    elif len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        compare(sys.argv[1])
    else:
        sys.exit(f"{__doc__}    python -m experiments.publishers ../publishers/bin/python")
