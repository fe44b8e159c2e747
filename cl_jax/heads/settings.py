"""The published heads' settings. The classifier reads them here, because the heads themselves import JAX."""

from cl_jax.config.setting import POSITIVE, setting

SLDA_SHRINKAGES = setting((0.003, 0.03, 0.1, 0.5), "shrinkages towards the identity, to choose from", "(0, 1]")
FECAM_SHRINKAGES = setting((0.1, 1.0, 10.0), "multiples of the mean variance to add, to choose from", POSITIVE)
RANPAC_RIDGES = setting((0.01, 0.1, 1.0, 10.0), "ridges relative to the Gram matrix, to choose from", POSITIVE)
RANPAC_WIDTH = setting(10_000, "units of the random layer", "[1, 1e5]")

HEAD_SETTINGS = {
    "ranpac.width": RANPAC_WIDTH,
    "slda.shrinkages": SLDA_SHRINKAGES,
    "fecam.shrinkages": FECAM_SHRINKAGES,
    "ranpac.ridges": RANPAC_RIDGES,
}
