-- One row per image id that the caller asks about. It is empty when the caller asks about deployments.
CREATE TEMP TABLE requested_ids (image_id TEXT)
