"""Comparing runs: estimates with intervals, tables and charts."""
