"""This package turns labelled examples into splits, tasks and streams."""
