-- One row per deployment whose models have a label among `taxon_ids`.
--
-- requires: deployment_models, label_taxa
-- parameters: taxon_ids
SELECT DISTINCT deployment
FROM deployment_models JOIN label_taxa USING (model_version)
WHERE list_contains($taxon_ids::INT[], taxon_id)
