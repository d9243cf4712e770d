-- One row per stratum of the candidates: a deployment, period, depth layer, model label and confidence band.
-- Strata that differ only in label and band share a `cell_index`.
--
-- requires: audit_candidates
SELECT deployment, period, depth_min_m, depth_max_m, model_label, confidence_band, count(*) AS image_count,
       dense_rank() OVER (ORDER BY deployment, period, depth_min_m, depth_max_m) - 1 AS cell_index
FROM audit_candidates
GROUP BY deployment, period, depth_min_m, depth_max_m, model_label, confidence_band
ORDER BY deployment, period, depth_min_m, depth_max_m, model_label, confidence_band
