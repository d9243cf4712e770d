"""Readers of the files that `labels import` accepts."""
