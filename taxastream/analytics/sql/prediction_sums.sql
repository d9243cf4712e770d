-- One row per group of scanned predictions that all count alike: by sample where that is measured, and else
-- by interval. The images of samples are read for their times only if some sample may be unmeasured.
--
-- requires: sample_sums, measured_samples, scanned_predictions, sum_predictions
-- parameters: should_read_sampled_times
CREATE TEMP TABLE prediction_sums AS
WITH unmeasured_predictions AS (
    FROM (FROM scanned_predictions WHERE $should_read_sampled_times OR sample_id IS NULL)
    ANTI JOIN measured_samples USING (deployment, sample_id))
FROM sample_sums SEMI JOIN measured_samples USING (deployment, sample_id)
UNION ALL
FROM sum_predictions(unmeasured_predictions, true)
