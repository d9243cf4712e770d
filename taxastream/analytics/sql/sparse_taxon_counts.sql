-- One row per cell and taxon that was seen there, or that an audit estimates to be there.
--
-- requires: cell_summaries, taxon_tallies, corrections, count_taxa
CREATE TEMP VIEW sparse_taxon_counts AS
WITH present_pairs AS (
    FROM cell_summaries
    JOIN (SELECT cell_id, taxon_id FROM taxon_tallies
          UNION
          SELECT cell_id, taxon_id FROM corrections WHERE count_estimate > 0) USING (cell_id))
FROM count_taxa(present_pairs)
