"""The heads' settings."""

from cl_jax.heads import HEAD_SETTINGS

SLDA_SHRINKAGES = HEAD_SETTINGS["slda.shrinkages"]
FECAM_SHRINKAGES = HEAD_SETTINGS["fecam.shrinkages"]
RANPAC_RIDGES = HEAD_SETTINGS["ranpac.ridges"]
RANPAC_WIDTH = HEAD_SETTINGS["ranpac.width"]
