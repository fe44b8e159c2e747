"""Closed-form heads: sums over examples, and the classifiers that follow from them."""
