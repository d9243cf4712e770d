-- One row per frame that would be listed with no detections, though it is not public. Other tools would take it
-- for a frame in which a detector found no person.
--
-- requires: published_sightings, nonpublic_images, label_categories
CREATE TEMP TABLE unchecked_empty_frames AS
SELECT image_id
FROM published_sightings
SEMI JOIN nonpublic_images USING (image_id)
JOIN label_categories USING (model_version, label)
GROUP BY image_id
HAVING bool_and(category IS NULL AND (is_human_label OR sighting_id = image_id))
