-- One row per taxon that a label resolves to at the selected rank.
--
-- requires: resolved_labels
CREATE TEMP TABLE reported_taxa AS
SELECT DISTINCT taxon_id, taxon, rank, kind, path, lineage FROM resolved_labels ORDER BY taxon_id
