-- One row per file name, file stem or image id that occurs in the imported records.
CREATE TEMP TABLE record_names (name TEXT)
