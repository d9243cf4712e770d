-- One row per drawn image: in each stratum, the `sample_size` candidates with the lowest random key.
--
-- requires: audit_candidates, audit_allocation
-- parameters: salt, unclassified_label
SELECT image_id, candidate.deployment, candidate.period,
       nullif(candidate.model_label, $unclassified_label) AS predicted, inclusion_probability
FROM (SELECT *, hash(image_id || $salt) / 2 ** 64 AS random_key FROM audit_candidates) candidate
JOIN audit_allocation stratum
    ON candidate.deployment IS NOT DISTINCT FROM stratum.deployment
    AND candidate.period IS NOT DISTINCT FROM stratum.period
    AND candidate.depth_min_m IS NOT DISTINCT FROM stratum.depth_min_m
    AND candidate.depth_max_m IS NOT DISTINCT FROM stratum.depth_max_m
    AND candidate.model_label IS NOT DISTINCT FROM stratum.model_label
    AND candidate.confidence_band IS NOT DISTINCT FROM stratum.confidence_band
-- Only the few candidates with the lowest keys need sorting.
WHERE sample_size > 0 AND random_key <= (2 * sample_size + 40) / image_count
QUALIFY row_number() OVER (PARTITION BY cell_index, candidate.model_label, candidate.confidence_band
                           ORDER BY random_key) <= sample_size
ORDER BY image_id
