-- One row per image of one of `taxon_ids` at a deployment: human labels first, then by confidence.
--
-- requires: usable_sightings, label_taxa
-- parameters: deployment_name, taxon_ids, max_image_count
SELECT image_id
FROM usable_sightings JOIN label_taxa USING (model_version, label)
WHERE deployment = $deployment_name AND list_contains($taxon_ids::INT[], taxon_id)
GROUP BY image_id
ORDER BY max(is_human_label) DESC, max(confidence) DESC, image_id DESC
LIMIT $max_image_count
