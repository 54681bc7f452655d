"""What drl reads from a user's wrappers, and the wrappers that it adds."""
