-- The first `max_count` ids, strictly between `after_id` and `before_id`, of the images that count as one of
-- `labels`: by a person's label or, without one, by the prediction for the image or for one of its boxes.
-- Only `predictions` is filtered by model version and deployment, since the other tables lack those columns.
--
-- requires: current_labels, predictions, detections
-- parameters: labels, after_id, before_id, model_versions, deployment, max_count
SELECT image_id FROM current_labels
WHERE label IN $labels::TEXT[] AND image_id > $after_id AND image_id < $before_id
UNION
FROM (
    SELECT image_id FROM predictions
    WHERE label IN $labels::TEXT[] AND image_id > $after_id AND image_id < $before_id
        AND model_version IN $model_versions::TEXT[]
        AND ($deployment::TEXT IS NULL OR deployment = $deployment::TEXT)
    UNION ALL
    SELECT image_id FROM detections
    WHERE label IN $labels::TEXT[] AND image_id > $after_id AND image_id < $before_id
) ANTI JOIN current_labels USING (image_id)
ORDER BY image_id
LIMIT $max_count
