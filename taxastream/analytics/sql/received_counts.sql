-- One row per deployment and sample, null included, with the number of its scanned images.
--
-- requires: raw_tallies
CREATE TEMP TABLE received_counts AS
SELECT deployment, sample_id, sum(prediction_count)::BIGINT AS received_count
FROM raw_tallies
GROUP BY ALL
