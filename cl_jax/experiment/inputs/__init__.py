"""These modules read an experiment's sources, and keep what later tasks need of them."""
