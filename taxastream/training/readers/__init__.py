"""Readers of labelled images, one module per annotation format."""
