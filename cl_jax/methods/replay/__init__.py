"""Methods that store examples of earlier tasks."""
