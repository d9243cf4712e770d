-- The ids of up to `max_count` low-confidence images that have no label and are in no audit. They are taken
-- from the `candidate_count` least confident ones, round-robin over the predicted labels.
-- `scan_count` adds the number of excluded images to that, so that a top-N scan can precede the anti joins.
--
-- requires: predictions, current_labels, audits
-- parameters: model_versions, deployment, captured_before, scan_count, candidate_count, max_count
WITH least_confident AS (
    SELECT image_id, label, confidence
    FROM predictions
    WHERE model_version IN $model_versions::TEXT[] AND confidence NOT NULL
        AND ($deployment::TEXT IS NULL OR deployment = $deployment::TEXT)
        AND ($captured_before::TIMESTAMPTZ IS NULL OR captured_at < $captured_before::TIMESTAMPTZ)
    ORDER BY confidence, image_id
    LIMIT $scan_count
), candidates AS (
    FROM least_confident ANTI JOIN current_labels USING (image_id) ANTI JOIN audits USING (image_id)
    ORDER BY confidence, image_id
    LIMIT $candidate_count
)
SELECT image_id
FROM candidates
ORDER BY row_number() OVER (PARTITION BY label ORDER BY confidence, image_id), confidence, image_id
LIMIT $max_count
