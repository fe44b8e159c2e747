"""The results show none of a user's own examples unless they ask."""

import numpy as np
import pytest
from flax import linen as nn

import cl_jax


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"data.show_examples": True}])
def test_xdas_diagnostics_hold_an_image_only_on_request(cli, settings):
    images = np.random.default_rng(0).integers(256, size=(40, 8, 8, 3), dtype=np.uint8)
    data = {"x_train": images, "y_train": np.arange(40) % 2}
    model = nn.Sequential([nn.Conv(2, (3, 3)), cl_jax.activation])
    results = cl_jax.run("xda", model=model, data=data, epochs=1, reference="none", settings=settings, out="run")
    pictures = results["runs"][0]["diagnostics"].keys() & {"xda.image", "xda.map_before", "xda.map_after"}
    assert len(pictures) == (3 if settings else 0)
    assert cli("report", "run")[0] == 0
