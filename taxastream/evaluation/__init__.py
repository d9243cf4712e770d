"""Measures a model on labelled images: scores, an HTML report, cross-validation and attention maps."""
