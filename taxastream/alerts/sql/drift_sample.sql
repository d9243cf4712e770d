-- One row per image in a pseudo-random sample of those that are new to a deployment's drift detector. The
-- last two columns are maxima over all the new images, sampled or not.
--
-- requires: usable_sightings
-- parameters: deployment_name, max_image_count, is_first_sample, min_capture_time
-- parameters: stored_after, max_write_time, captured_after
SELECT image_id, captured_at, source, model_version, model_label AS label, quorum_agreement, novelty,
       max(stored_at) OVER () AS last_stored_at, max(captured_at) OVER () AS last_captured_at
FROM usable_sightings
WHERE deployment = $deployment_name AND is_first_of_image AND model_label NOT NULL
    -- An image of the backlog is sampled once its first model has revised its `stored_at`.
    AND model_version != ''
    AND ($is_first_sample OR captured_at >= $min_capture_time)
    AND ($is_first_sample
         OR captured_at > $captured_after::TIMESTAMPTZ
         OR (stored_at <= $max_write_time AND stored_at > coalesce($stored_after::TIMESTAMPTZ, '-infinity')))
ORDER BY hash(image_id)
LIMIT $max_image_count
