"""The interface of a stored model that predicts."""
