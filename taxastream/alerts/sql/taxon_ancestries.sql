-- One row per model version and label, with the names that a limit or a watch can match it by.
--
-- requires: reported_taxa, label_taxa
SELECT taxon_id, taxon, reported_taxa.kind, path || lineage AS ancestor_path, species
FROM reported_taxa JOIN label_taxa USING (taxon_id)
WHERE reported_taxa.kind != 'unclassified'
