"""The trainer, which is a method as pure functions of a state and a batch, and the loop that runs its stages."""
