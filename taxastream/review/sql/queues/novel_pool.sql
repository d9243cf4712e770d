-- Up to `max_count` unlabelled candidates with a novelty of at least `min_novelty`, highest first. Of those whose
-- model has no novelty score, the least confident `low_confidence_share` follow.
--
-- requires: pool_candidates, current_labels
-- parameters: min_novelty, low_confidence_share, max_count
WITH unscored_images AS (
    SELECT image_id, confidence, novelty FROM pool_candidates WHERE novelty IS NULL AND confidence NOT NULL
    QUALIFY percent_rank() OVER (ORDER BY confidence, image_id) <= $low_confidence_share
)
SELECT image_id, novelty
FROM (
    SELECT image_id, confidence, novelty FROM pool_candidates WHERE novelty >= $min_novelty
    UNION ALL
    FROM unscored_images
) ANTI JOIN current_labels USING (image_id)
ORDER BY novelty DESC NULLS LAST, confidence, image_id
LIMIT $max_count
