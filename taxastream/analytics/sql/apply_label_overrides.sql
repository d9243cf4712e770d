-- One row per sighting of a relation of images: each of an image's overrides, or else the image itself.
--
-- requires: label_overrides
-- parameters: has_label_overrides
CREATE TEMP MACRO apply_label_overrides(relation_name) AS TABLE
SELECT * EXCLUDE (is_void)
FROM (SELECT -- Outside the model's domain its labels for the boxes are void too. The boxes themselves remain.
             image.is_out_of_domain AND replacement.is_human_label IS NOT TRUE AS is_void,
             image.* REPLACE (
                 is_void AS is_out_of_domain,
                 if(is_void, image.label, coalesce(replacement.label, image.label)) AS label,
                 if(is_void, image.confidence, coalesce(replacement.confidence, image.confidence))
                     AS confidence,
                 if(is_void, image.top_labels, coalesce(replacement.top_labels, image.top_labels))
                     AS top_labels,
                 if(is_void, image.top_probabilities,
                    coalesce(replacement.top_probabilities, image.top_probabilities)) AS top_probabilities),
             image.label AS model_label,
             image.confidence AS model_confidence,
             coalesce(sighting_id, image.image_id) AS sighting_id,
             coalesce(is_human_label, false) AS is_human_label,
             coalesce(is_validated, false) AS is_validated,
             individual_count, labelled_by, labelled_at,
             coalesce(if(is_void, is_first_of_image, is_first_of_label), true) AS is_first_of_label,
             coalesce(is_first_of_image, true) AS is_first_of_image
      FROM query_table(relation_name) image
      LEFT JOIN label_overrides replacement
          ON $has_label_overrides
          AND image.image_id = replacement.image_id
          AND (replacement.is_human_label OR replacement.boxes_id = image.boxes_id))
