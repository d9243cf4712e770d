-- One row per row of `audit_forecasts`, beside the taxon's current count and interval.
--
-- requires: taxon_counts, audit_forecasts
SELECT site, period, taxon, depth_min_m, depth_max_m, count, audited, count_low, count_high,
       if(correction = 'validated', 0, required_answer_count) AS more_images
FROM taxon_counts JOIN audit_forecasts USING (cell_id, taxon_id)
ORDER BY cell_id, taxon
