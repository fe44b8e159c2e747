"""Methods that keep the weights, or the outputs, near those of earlier tasks."""
