"""These modules load a stored model as a pure function."""
