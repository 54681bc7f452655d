"""A run from start to finish: starting up, logging, evaluating, saving and stopping."""
