"""Exports a model version as a SPARROW bundle: one ONNX graph with its preprocessing and all its members."""
