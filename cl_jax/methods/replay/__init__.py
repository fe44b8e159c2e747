"""These methods store examples of earlier tasks."""
