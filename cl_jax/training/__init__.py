"""Training as pure functions of a state and a batch. It knows no file, source or schedule."""
