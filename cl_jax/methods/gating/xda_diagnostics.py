"""These diagnostics of one context are those that the thesis plots (figures 5.4, 5.5 and 6.15)."""

from typing import Any

import jax
import jax.numpy as jnp

from cl_jax.config.charts import Chart
from cl_jax.core.values import Batch, Outputs

BINS, SPAN = 32, 4.0
CHARTS = (
    Chart(
        "distance",
        "history",
        {"xda.distance": "mean |φ − μ|"},
        "Mean distance between the thresholds φ and the means μ, while training.",
    ),
    Chart(
        "distributions",
        "histograms",
        {"xda.phi": "φ", "xda.mu": "μ", "xda.activations": "forwarded"},
        "φ, μ and the forwarded activations, averaged over tasks.",
    ),
    Chart("forwarded", "layers", {"share_active": "forwarded (%)"}, "Share of the activations forwarded."),
    Chart(
        "overlap",
        "matrix",
        {"overlap": "overlap of active units (%)"},
        "Overlap between tasks: the weighted Jaccard index of the units' activity rates.",
    ),
    Chart(
        "maps",
        "maps",
        {"xda.image": "input", "xda.map_before": "before the gate", "xda.map_after": "after the gate"},
        "One test image a task, and the first convolution's first channel.",
    ),
)


def describe_context(phi: list[jax.Array], mu: list[jax.Array], batch: Batch, outputs: Outputs) -> dict[str, Any]:
    """Return each site's histograms from -SPAN to SPAN, and for a convolution one example's first activation map."""
    forwarded = [(h != 0) * batch.weight.reshape(-1, *[1] * (h.ndim - 1)) for h in outputs.activations]
    description = {
        "phi": jnp.stack([_histogram(values, jnp.ones_like(values)) for values in phi]),
        "mu": jnp.stack([_histogram(values, jnp.ones_like(values)) for values in mu]),
        "activations": jnp.stack([_histogram(*site) for site in zip(outputs.activations, forwarded, strict=True)]),
    }
    if outputs.activations[0].ndim == 4 and getattr(batch.inputs, "ndim", 0) == 4:
        image, before, after = batch.inputs[0], outputs.notes[0][0], outputs.activations[0][0]
        description |= {"image": image, "map_before": before[..., 0], "map_after": after[..., 0]}
    return description


def _histogram(values: jax.Array, weights: jax.Array) -> jax.Array:
    bins = jnp.clip((values + SPAN) * (BINS / (2 * SPAN)), 0, BINS - 1).astype(int)
    return jnp.zeros(BINS).at[bins.ravel()].add(weights.ravel()) / jnp.maximum(weights.sum(), 1)
