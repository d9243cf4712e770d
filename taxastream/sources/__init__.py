"""Turns files, watched directories and message headers into records."""
