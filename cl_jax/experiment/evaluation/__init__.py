"""These modules test a job's model, and turn the figures into results."""
