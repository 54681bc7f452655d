"""Observations: their parts, the Dicts and Tuples that hold those, and how a file describes a space."""
