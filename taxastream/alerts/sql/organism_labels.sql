-- One row per model version and label that names an organism.
--
-- requires: reported_taxa, label_taxa
SELECT taxon_id, taxon, model_version, label
FROM reported_taxa JOIN label_taxa USING (taxon_id)
WHERE reported_taxa.kind = 'organism'
