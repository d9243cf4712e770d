-- One row per image of `image_labels` that has one label, may be exported, and has not expired.
CREATE TEMP TABLE available_images (image_id TEXT, is_reduced BOOL)
