"""These modules write and read what cl_jax keeps on disk."""
