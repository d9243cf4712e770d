"""Retrains a model on people's labels, compares it with the champion, and backfills stored images."""
