"""These modules run independent jobs in threads, in processes or under Slurm."""
