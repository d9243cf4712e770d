"""Camtrap DP packages, versions 0.1 to 1."""
