"""A classifier that is a function of sums over its examples, so that they can be added and removed exactly."""
