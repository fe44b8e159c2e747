"""Methods that change the activation function, most of them for each task."""
