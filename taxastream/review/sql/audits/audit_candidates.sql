-- One row per selected image that a new draw can take. An answer for a labelled image corrects nothing, so
-- those are candidates only if all images are labelled, where a draw still reserves test images.
--
-- requires: sightings, audits, get_confidence_band
-- parameters: has_unlabelled_images
CREATE TEMP VIEW audit_candidates AS
SELECT image_id, deployment, period, depth_min_m, depth_max_m, model_label,
       get_confidence_band(model_confidence) AS confidence_band
FROM sightings ANTI JOIN audits USING (image_id)
WHERE is_first_of_image AND NOT (is_human_label AND $has_unlabelled_images)
