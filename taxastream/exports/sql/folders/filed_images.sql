-- One row per image that is written.
--
-- requires: image_labels, available_images
CREATE TEMP VIEW filed_images AS FROM image_labels JOIN available_images USING (image_id)
