"""Files: the run folder, checkpoints and TensorBoard's events."""
