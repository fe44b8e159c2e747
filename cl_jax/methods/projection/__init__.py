"""Methods that turn the updates away from what earlier tasks use."""
