-- One row per object whose file may be exported and has not expired.
CREATE TEMP TABLE stored_object_ids (image_id TEXT)
