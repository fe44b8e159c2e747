"""Writing and reading what cl_jax keeps on disk."""
