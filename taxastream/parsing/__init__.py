"""Parsers for text that people and instruments write: cells, dates and tables."""
