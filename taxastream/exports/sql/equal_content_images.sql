-- One row per stored image whose content another image of its deployment has too.
CREATE TEMP TABLE equal_content_images (image_id TEXT, content_hash TEXT)
