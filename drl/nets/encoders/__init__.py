"""Encoders turn observations into features."""
