-- One row per image whose file was copied into the package, with its path there.
CREATE TEMP TABLE copied_images (image_id TEXT, file_path TEXT)
