-- One row per taxon and depth layer: organisms first, and then by descending count. Each list has one item per
-- item of `periods`, and is named after its column in `taxon_counts`.
--
-- requires: taxon_counts, format_depth_layer
SELECT taxon, rank, kind, path,
       format_depth_layer(depth_min_m, depth_max_m) AS layer,
       max(unit) AS unit,
       coalesce(sum(count), 0)::BIGINT AS total,
       list(period ORDER BY cell_id) AS periods,
       list(correction ORDER BY cell_id) AS correction,
       list(audited ORDER BY cell_id) AS audited,
       list(count ORDER BY cell_id) AS count,
       list(corrected_count ORDER BY cell_id) AS corrected_count,
       list(count_low ORDER BY cell_id) AS count_low,
       list(count_high ORDER BY cell_id) AS count_high,
       list(abundance ORDER BY cell_id) AS abundance,
       list(corrected_abundance ORDER BY cell_id) AS corrected_abundance,
       list(abundance_low ORDER BY cell_id) AS abundance_low,
       list(abundance_high ORDER BY cell_id) AS abundance_high
FROM taxon_counts
WHERE period NOT NULL
GROUP BY taxon, rank, kind, path, layer
ORDER BY kind != 'organism', total DESC, taxon, layer
