"""What cl_jax keeps on disk."""
