-- The rows of `predictions` or `detections`, with the scores of the selected backfill where it has any.
-- `detection_key` is the row's `detection_id`, or null for a whole image.
--
-- requires: backfill
-- parameters: backfill_version
-- fragments: backfilled_score_columns
CREATE TEMP MACRO apply_backfill(relation_name, detection_key) AS TABLE
SELECT adopted.* REPLACE ({backfilled_score_columns})
FROM query_table(relation_name) adopted
LEFT JOIN (FROM backfill WHERE model_version = $backfill_version) backfilled
    ON backfilled.image_id = adopted.image_id
    AND backfilled.boxes_id IS NOT DISTINCT FROM adopted.boxes_id
    AND backfilled.detection_id IS NOT DISTINCT FROM detection_key
