"""Lineages of labels, contextual label smoothing, and roll-up to coarser ranks."""
