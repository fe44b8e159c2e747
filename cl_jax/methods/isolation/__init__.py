"""These methods give each task weights of its own, and freeze them."""
