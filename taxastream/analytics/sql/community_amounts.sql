-- One row per comparable cell and organism. `amount` is its abundance, or without effort its events or
-- images.
--
-- requires: taxon_counts, comparable_cells, reported_taxa
CREATE TEMP TABLE community_amounts AS
SELECT cell_id, taxon_id, lineage, effort NOT NULL AS is_rate,
       if(is_rate, abundance, coalesce(events, count)) AS amount,
       coalesce(unit, if(is_camera AND period NOT NULL, 'events', 'images')) AS basis
FROM taxon_counts
SEMI JOIN comparable_cells USING (cell_id)
JOIN (SELECT taxon_id, lineage FROM reported_taxa) USING (taxon_id)
WHERE kind = 'organism'
