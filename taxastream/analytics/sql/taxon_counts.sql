-- One row per cell and taxon of its site, zeros and nulls included.
--
-- requires: cell_summaries, site_taxa, count_taxa
CREATE TEMP VIEW taxon_counts AS
WITH all_pairs AS (FROM cell_summaries JOIN site_taxa USING (site))
FROM count_taxa(all_pairs)
