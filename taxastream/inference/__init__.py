"""Runs a model version on decoded images: a cascade of tiers over members behind one backend interface."""
