"""Causal language models with low-rank adapters, as pure functions of their published weights."""
