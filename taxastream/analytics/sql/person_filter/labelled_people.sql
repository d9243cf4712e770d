-- One row per requested image and current human label that names a person.
--
-- requires: current_labels, label_findings, requested_ids
-- parameters: min_requested_id, max_requested_id
SELECT image_id, label
FROM current_labels
SEMI JOIN (FROM label_findings WHERE model_version IS NULL AND finding = 'person') USING (label)
WHERE image_id BETWEEN $min_requested_id AND $max_requested_id AND image_id IN (FROM requested_ids)
ORDER BY ALL
