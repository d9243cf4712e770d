-- One row per cell, with its richness and its Shannon and Simpson indices. A coarse taxon beside one of its
-- members, such as Copepoda beside Calanus, may be no further taxon, so it is excluded.
--
-- requires: community_amounts, comparable_cells, cell_summaries
WITH present_lineages AS (
    -- Labels with one lineage, such as a larva and its adult, are one taxon.
    SELECT cell_id, lineage, basis, sum(amount ORDER BY taxon_id) AS amount
    FROM community_amounts WHERE amount > 0 GROUP BY ALL),
flagged_lineages AS (
    SELECT *, EXISTS (FROM present_lineages finer
                      WHERE finer.cell_id = coarser.cell_id AND finer.lineage != coarser.lineage
                          AND starts_with(finer.lineage, coarser.lineage)) AS is_coarse
    FROM present_lineages coarser),
lineage_shares AS (
    SELECT cell_id, amount / sum(amount) OVER (PARTITION BY cell_id) AS share
    FROM flagged_lineages WHERE NOT is_coarse)
SELECT site, period, depth_min_m, depth_max_m,
       if(cell_id IN (FROM comparable_cells), coalesce(richness, 0), NULL) AS richness,
       shannon, simpson, coarse_share, basis, effort, effort_unit, mixed_models
FROM cell_summaries
LEFT JOIN (SELECT cell_id, count(*) AS richness, round(abs(sum(share * ln(share))), 12) AS shannon,
                  round(1 - sum(share * share), 12) AS simpson
           FROM lineage_shares GROUP BY ALL) USING (cell_id)
LEFT JOIN (SELECT cell_id, any_value(basis) AS basis,
                  sum(amount * is_coarse::INT) / sum(amount) AS coarse_share
           FROM flagged_lineages GROUP BY ALL) USING (cell_id)
ORDER BY cell_id
