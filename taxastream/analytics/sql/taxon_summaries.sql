-- One row per reported taxon, with the model versions that have learned it.
--
-- requires: reported_taxa, label_taxa
CREATE TEMP TABLE taxon_summaries AS
FROM reported_taxa
JOIN (SELECT taxon_id, coalesce(list(DISTINCT model_version) FILTER (is_learned), []) AS learning_versions,
             bool_or(measure_factor NOT NULL) AS has_any_factor
      FROM label_taxa GROUP BY ALL) USING (taxon_id)
