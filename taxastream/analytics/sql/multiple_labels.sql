-- One row per current label of a scanned image that has several, the highest individual count first.
--
-- requires: current_labels, scanned_predictions
SELECT label_id, image_id, model_version, human_label.label
FROM (FROM current_labels QUALIFY count(*) OVER (PARTITION BY image_id) > 1) human_label
JOIN scanned_predictions USING (image_id)
ORDER BY individual_count DESC NULLS LAST, label_id
