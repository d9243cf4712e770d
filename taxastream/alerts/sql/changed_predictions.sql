-- One row per prediction that is new, and one per prediction that has a new label. Without a new label, the
-- constant `has_new_labels` spares the join with all predictions.
--
-- requires: predictions, labels, is_new_write
-- parameters: has_new_labels
CREATE TEMP VIEW changed_predictions AS
SELECT deployment, captured_at, arrived_at, stored_at, true AS is_new_capture
FROM predictions WHERE is_new_write(stored_at)
UNION ALL
SELECT deployment, captured_at, arrived_at, stored_at, false
FROM predictions SEMI JOIN (FROM labels WHERE is_new_write(stored_at)) USING (image_id)
WHERE $has_new_labels
