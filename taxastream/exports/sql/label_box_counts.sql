-- One row per human label that names the only animal in a frame with boxes. A person labels a whole frame, so
-- the boxes count that taxon only in this case.
--
-- requires: published_sightings, label_taxa, detections, current_labels
CREATE TEMP TABLE label_box_counts AS
WITH sole_animal_labels AS (
    SELECT sighting_id, image_id, boxes_id
    FROM published_sightings JOIN label_taxa USING (model_version, label)
    WHERE is_human_label AND kind IN ('organism', 'unidentified')
    QUALIFY count(*) OVER (PARTITION BY image_id) = 1),
box_counts AS (
    SELECT image_id, boxes_id, count(*) AS box_count
    FROM detections SEMI JOIN current_labels USING (image_id)
    GROUP BY ALL)
SELECT sighting_id, box_count FROM sole_animal_labels JOIN box_counts USING (image_id, boxes_id)
