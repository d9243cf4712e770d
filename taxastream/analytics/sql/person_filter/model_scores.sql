-- One row per result that any model has given for a frame or a box, now or in the past.
--
-- requires: predictions, detections, past_predictions, past_detections, backfill
-- fragments: is_related_exposure
CREATE TEMP VIEW model_scores AS
WITH all_scores AS (
    SELECT image_id, model_version, boxes_id, route, label, confidence, top_labels, top_probabilities,
           true AS is_current
    FROM predictions
    UNION ALL
    SELECT image_id, model_version, boxes_id, route, label, confidence, top_labels, top_probabilities, true
    FROM detections
    UNION ALL
    SELECT image_id, model_version, boxes_id, route, label, confidence, top_labels, top_probabilities, false
    FROM past_predictions
    UNION ALL
    SELECT image_id, model_version, boxes_id, route, label, confidence, top_labels, top_probabilities, false
    FROM past_detections
    UNION ALL
    SELECT image_id, model_version, boxes_id, route, label, confidence, top_labels, top_probabilities, false
    FROM backfill)
FROM all_scores WHERE {is_related_exposure}
