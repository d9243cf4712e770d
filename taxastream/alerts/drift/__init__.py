"""Detects changes in a deployment's image quality, and in the community that its model sees."""
