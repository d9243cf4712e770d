-- One row per deployment with an image of one of `taxon_ids`, in a session of images that are dated by arrival.
--
-- requires: usable_sightings, label_taxa
-- parameters: taxon_ids
SELECT deployment, count(DISTINCT image_id) AS image_count, max(arrival_time) AS last_arrival_time
FROM usable_sightings JOIN label_taxa USING (model_version, label)
WHERE list_contains($taxon_ids::INT[], taxon_id)
GROUP BY ALL
