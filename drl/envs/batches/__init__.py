"""A vector environment from `gymnasium.vector`, as it comes."""
