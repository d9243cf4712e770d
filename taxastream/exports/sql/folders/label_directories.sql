-- One row per label of `filed_images`, with the name of its directory.
CREATE TEMP TABLE label_directories (label TEXT, directory_name TEXT)
