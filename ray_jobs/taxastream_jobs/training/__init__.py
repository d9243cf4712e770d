"""Trains the members of an ensemble in parallel with Ray Train."""
