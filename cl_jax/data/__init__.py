"""Reading files, preprocessing their values, and splitting them into tasks. Nothing here imports JAX."""
