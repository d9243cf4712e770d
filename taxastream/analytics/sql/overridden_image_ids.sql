-- One row per image that may count as something other than its prediction's label: it has a human label,
-- or detections with different labels.
--
-- requires: current_labels, detections
-- build if: has_label_overrides
-- empty columns: image_id TEXT
CREATE TEMP TABLE overridden_image_ids AS
SELECT image_id FROM current_labels
UNION
SELECT image_id FROM detections GROUP BY ALL HAVING min(label) != max(label)
