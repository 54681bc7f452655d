"""The textbook algorithms, on a table or on linear features."""
