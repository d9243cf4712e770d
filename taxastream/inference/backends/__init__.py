"""Implementations of `Backend`, and the choice of backend and precision for this machine."""
