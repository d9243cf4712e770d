-- One row per human label, and per detection of an image without one. These replace the image's own label.
-- The condition keeps every view of the sightings from planning these window functions for no rows.
-- Labels of one image that have been merged count as one label, with the sum of their individuals.
--
-- requires: current_labels, duplicate_labels, detections
-- build if: has_label_overrides
-- empty columns: image_id TEXT, sighting_id TEXT, label TEXT, is_human_label BOOL, confidence DOUBLE
-- empty columns: labelled_by TEXT, labelled_at TIMESTAMPTZ, individual_count BIGINT, is_validated BOOL
-- empty columns: boxes_id TEXT, top_labels TEXT[], top_probabilities DOUBLE[]
-- empty columns: is_first_of_image BOOL, is_first_of_label BOOL
CREATE TEMP VIEW label_overrides AS
SELECT *,
       row_number() OVER (PARTITION BY image_id, boxes_id ORDER BY sighting_id) = 1 AS is_first_of_image,
       row_number() OVER (PARTITION BY image_id, boxes_id, get_current_name(label) ORDER BY sighting_id) = 1
           AS is_first_of_label
FROM (SELECT image_id, label_id AS sighting_id, label, true AS is_human_label, 1.0::DOUBLE AS confidence,
             labelled_by, labelled_at, individual_count, is_inferred IS NOT TRUE AS is_validated
      FROM (SELECT * REPLACE (
                (sum(individual_count) OVER (PARTITION BY image_id, get_current_name(label)))::BIGINT
                    AS individual_count)
            FROM current_labels)
      ANTI JOIN duplicate_labels USING (label_id)
      UNION ALL BY NAME
      SELECT image_id, detection_id AS sighting_id, label, false AS is_human_label, confidence, boxes_id,
             top_labels, top_probabilities
      FROM detections ANTI JOIN current_labels USING (image_id))
