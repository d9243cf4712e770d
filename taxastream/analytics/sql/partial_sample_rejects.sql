-- One row per reject of a sample of which some images are stored, but not all. Only there can a reject that
-- matters have been retried.
--
-- requires: rejects, samples, received_counts
CREATE TEMP TABLE partial_sample_rejects AS
SELECT deployment, sample_id, image_id, source, reason
FROM rejects
SEMI JOIN (FROM samples JOIN received_counts USING (deployment, sample_id)
           WHERE received_count < expected_images)
    USING (deployment, sample_id)
