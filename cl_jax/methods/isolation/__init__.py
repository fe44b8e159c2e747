"""Methods that give each task weights of its own, and freeze them."""
