-- One row per label that a published sighting has or ranks, or that its model has learned.
--
-- requires: label_taxa, published_sightings
-- parameters: unclassified_label
SELECT DISTINCT get_current_name(stored.label) AS label
FROM (SELECT label FROM label_taxa SEMI JOIN published_sightings USING (model_version) WHERE is_learned
      UNION SELECT label FROM published_sightings
      UNION SELECT unnest(top_labels) FROM published_sightings) stored
WHERE stored.label != $unclassified_label
ORDER BY 1
