"""Raises, clears and delivers alerts on instruments, abundances and drift. `checker` is the entry point."""
