"""From labelled examples to splits, tasks and streams."""
