"""Processes, proxies and injected faults that the tests and `benchmarks.faults` share."""
