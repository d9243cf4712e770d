-- One row per model version and label, with its `taxon_id` in `reported_taxa`.
--
-- requires: resolved_labels
CREATE TEMP TABLE label_taxa AS
SELECT model_version, label, taxon_id, species, kind, is_sensitive, measure_factor, is_learned
FROM resolved_labels
