"""Settings, assembly, files, logs and evaluation: all that turns the parts into a run."""
