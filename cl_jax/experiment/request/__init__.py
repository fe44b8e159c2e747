"""These modules turn flags and settings files into the full configuration of each method."""
