"""`results.json`, whose format has only gained keys. It is read with those filled in."""

from pathlib import Path

from cl_jax.storage.files import Content
from cl_jax.storage.migrations.input_spec import current_input_spec
from cl_jax.storage.migrations.settings import current_config

CHART_FIELDS = ("name", "kind", "values", "caption")
# The first release stored no charts, and always drew these.
XDA_CHARTS = (
    ("distance", "history", {"xda.distance": "mean |φ − μ|"}, "The distance between thresholds and means."),
    ("distributions", "histograms", {"xda.phi": "φ", "xda.mu": "μ", "xda.activations": "forwarded"}, "Distributions."),
    ("forwarded", "layers", {"share_active": "forwarded (%)"}, "Share of the activations forwarded."),
    ("overlap", "matrix", {"overlap": "overlap of active units (%)"}, "Overlap between tasks."),
    ("maps", "maps", {"xda.image": "input", "xda.map_before": "before", "xda.map_after": "after"}, "The first gate."),
)
CHARTS = {
    "xda.strength": XDA_CHARTS,
    "hat.strength": (("capacity", "layers", {"hat.capacity": "used (%)"}, "Share of each layer that is protected."),),
}


def current_results(stored: Content, folder: Path) -> Content:
    """Return a folder's results with the keys that their release did not write."""
    results = stored | {"config": current_config(stored["config"])}
    if "charts" not in stored:
        charts = [chart for key in CHARTS if key in stored["config"] for chart in CHARTS[key]]
        results["charts"] = [dict(zip(CHART_FIELDS, chart, strict=True)) for chart in charts]
    if "preprocessing" in stored:
        results["preprocessing"] = current_input_spec(stored["preprocessing"], folder)
    return results
