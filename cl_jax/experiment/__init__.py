"""An experiment trains a method on a sequence of tasks, and measures what it forgets."""
