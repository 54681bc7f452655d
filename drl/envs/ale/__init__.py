"""Atari, on the Arcade Learning Environment."""
