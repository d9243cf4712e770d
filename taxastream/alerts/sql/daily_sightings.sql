-- One row per deployment and local day with an image of one of `taxon_ids`.
--
-- requires: usable_sightings, label_taxa
-- parameters: taxon_ids
SELECT deployment, local_time::DATE AS day, count(DISTINCT image_id) AS image_count,
       max(captured_at) AS last_captured_at
FROM usable_sightings JOIN label_taxa USING (model_version, label)
WHERE list_contains($taxon_ids::INT[], taxon_id)
GROUP BY ALL
