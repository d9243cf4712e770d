"""Imaging FlowCytobot (IFCB) bins."""
