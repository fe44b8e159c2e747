"""The patch features, against a calculation by hand."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cl_jax.pretrained.backbone import load_backbone
from cl_jax.pretrained.image_models import draw_patch_filters


def test_patch_features_match_a_calculation_by_hand():
    images = np.random.default_rng(0).integers(256, size=(50, 17, 17, 3), dtype=np.uint8)
    backbone = load_backbone("patches", False, size=17).with_filters(filters := draw_patch_filters(images))
    windows = np.array([[images[0, i : i + 6, j : j + 6].ravel() for j in range(12)] for i in range(12)], float)
    normal = (windows - windows.mean(-1, keepdims=True)) / np.sqrt(windows.var(-1, keepdims=True) + 10)
    z = normal @ np.asarray(filters["filters.weight"]).T + np.asarray(filters["filters.bias"])
    both = np.maximum(np.concatenate([z, -z], -1) - 0.5, 0)
    cells = [both[i : i + 4, j : j + 4].mean((0, 1)) for i in (0, 4, 8) for j in (0, 4, 8)]
    assert_allclose(backbone.features(images[:1])[0] ** 2, np.ravel(cells), atol=1e-4)
    # Noise has a variance of about 1 in every direction, so a whitened patch times a unit filter has 1 / 1.1.
    assert z.var() == pytest.approx(1 / 1.1, rel=0.1)
