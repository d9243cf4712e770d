"""Imports other tools' classifiers, and exports model versions. There is one module per format."""
