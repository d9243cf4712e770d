"""Turns the stored tables into ecological figures. Each relation is defined by one file in `sql/`."""
