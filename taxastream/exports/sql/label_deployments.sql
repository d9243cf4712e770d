-- One row per model version and label that was ever given to a frame or a box, with its deployments.
--
-- requires: predictions, detections, current_labels
WITH reports AS (
    SELECT deployment, model_version, label FROM predictions
    UNION ALL
    SELECT deployment, predictions.model_version, detections.label
    FROM detections JOIN predictions USING (image_id)
    UNION ALL
    SELECT deployment, model_version, current_labels.label FROM current_labels JOIN predictions USING (image_id))
SELECT model_version, label, list(DISTINCT deployment) AS deployment_names
FROM reports
WHERE label NOT NULL
GROUP BY ALL
