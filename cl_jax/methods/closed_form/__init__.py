"""The closed-form heads of `cl_jax.heads`, as methods."""
