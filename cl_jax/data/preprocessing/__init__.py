"""Preprocessing: what the values mean is decided on a model's sources, stored, and applied to all later inputs."""
