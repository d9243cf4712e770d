-- The ids of up to `max_count` candidates that count as one of `labels`: by a person's label or, without one, by
-- the prediction for the image or for one of its current boxes. People's labels come first, since they train the
-- next model. The others are a random sample.
--
-- requires: pool_candidates, current_labels, detections
-- parameters: labels, max_count
WITH labelled_images AS (
    SELECT image_id, bool_or(label IN $labels::TEXT[]) AS has_label FROM current_labels GROUP BY image_id
), matching_boxes AS (
    SELECT DISTINCT image_id, boxes_id, true AS has_box FROM detections WHERE label IN $labels::TEXT[]
)
SELECT image_id
FROM pool_candidates
LEFT JOIN labelled_images USING (image_id)
LEFT JOIN matching_boxes USING (image_id, boxes_id)
WHERE coalesce(has_label, has_box OR label IN $labels::TEXT[])
ORDER BY has_label NULLS LAST, md5(image_id)
LIMIT $max_count
