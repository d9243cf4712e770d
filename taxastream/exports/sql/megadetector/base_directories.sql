-- One row per deployment with absolute paths, unless the user gives a root directory.
CREATE TEMP TABLE base_directories (deployment TEXT, directory TEXT, replacement TEXT)
