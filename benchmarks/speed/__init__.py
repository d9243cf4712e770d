"""Times the service beside bare inference loops, in one run. docs/performance.md gives the method."""
