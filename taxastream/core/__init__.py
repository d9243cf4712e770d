"""Settings, the workspace, logging and file access, which every other package builds on."""
