-- One row per cell whose community is known: no taxon can be missing for lack of images or of a fitting
-- model.
--
-- requires: cell_summaries
CREATE TEMP TABLE comparable_cells AS
SELECT cell_id FROM cell_summaries
WHERE is_sampled AND is_complete AND NOT has_out_of_domain AND NOT has_unclassified
