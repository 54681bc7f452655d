"""Settings: their schema, recipes, overrides, and the names of users' code."""
