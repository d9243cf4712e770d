-- One row per deployment, local day and depth layer, with a list of its taxa that have a known count.
--
-- requires: cell_summaries, taxon_counts
WITH taxon_lists AS (
    SELECT cell_id,
           list({'taxon_id': taxon_id, 'count': coalesce(events, count)::BIGINT, 'abundance': abundance::DOUBLE})
               AS taxa
    FROM taxon_counts
    WHERE period NOT NULL AND count NOT NULL
    GROUP BY cell_id)
SELECT site AS deployment, period::DATE AS day,
       coalesce(printf('%g to %g m', depth_min_m, depth_max_m), '') AS layer,
       effort, model_versions, unit, NOT is_complete AS is_incomplete, has_out_of_domain AS is_out_of_domain,
       has_unclassified, taxa
FROM cell_summaries JOIN taxon_lists USING (cell_id)
ORDER BY deployment, day, layer
