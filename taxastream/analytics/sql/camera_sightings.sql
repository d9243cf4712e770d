-- One row per counted sighting of a living thing at a camera trap, with a capture time: the input of event
-- detection. `site_index` and `label_index` are row ids of `sites` and `label_taxa`. Only an uncertain
-- sighting has candidate labels.
--
-- requires: counted_sightings, label_taxa, sites
-- parameters: min_certain_confidence
CREATE TEMP VIEW camera_sightings AS
SELECT sighting_id, image_id, period, depth_min_m, depth_max_m, captured_at, local_time, is_human_label,
       confidence, site_index::INT AS site_index, label_index::INT AS label_index,
       epoch_us(captured_at) AS time_us, is_in_selection, weight::FLOAT AS weight,
       confidence::FLOAT AS support,
       if(confidence < $min_certain_confidence, top_labels, NULL) AS candidate_labels,
       if(confidence < $min_certain_confidence, top_probabilities, NULL) AS candidate_probabilities
FROM counted_sightings
JOIN (SELECT rowid AS label_index, model_version, label FROM label_taxa
      WHERE kind NOT IN ('non-living', 'unclassified'))
    USING (model_version, label)
JOIN (SELECT rowid AS site_index, deployment FROM sites WHERE is_camera) USING (deployment)
WHERE captured_at NOT NULL
