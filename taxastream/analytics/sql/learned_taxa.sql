-- One row per taxon and combination of model versions in a cell: whether all those versions have learned it.
--
-- requires: cell_summaries, taxon_summaries
CREATE TEMP TABLE learned_taxa AS
SELECT model_versions, taxon_id, list_has_all(learning_versions, model_version_list) AS is_learned_by_all
FROM (SELECT DISTINCT model_versions, model_version_list FROM cell_summaries)
CROSS JOIN taxon_summaries
