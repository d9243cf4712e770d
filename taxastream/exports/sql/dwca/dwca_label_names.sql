-- One row per distinct meaning of a label that was seen, or that a model has learned and an occurrence names.
--
-- requires: scientific_labels, scientific_taxa, survey_tallies, occurrences
SELECT DISTINCT get_current_name(label) AS current_label, kind, name, scientific_taxa.name_id
FROM scientific_labels LEFT JOIN scientific_taxa USING (name)
WHERE (model_version, label) IN (SELECT (model_version, label) FROM survey_tallies)
    OR (is_learned AND name IN (SELECT name FROM occurrences))
ORDER BY ALL
