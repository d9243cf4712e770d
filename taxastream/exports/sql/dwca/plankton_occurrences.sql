-- One row per plankton survey, scientific name and validation status. A density is null unless every label
-- under that name has its factor, and the survey has no unclassified image.
--
-- requires: survey_tallies, scientific_labels, surveys, hash_parts
-- parameters: unclassified_label
CREATE TEMP VIEW plankton_occurrences AS
WITH classified_surveys AS (
    SELECT survey_id, effort FROM surveys
    ANTI JOIN (FROM survey_tallies WHERE label = $unclassified_label) USING (survey_id))
SELECT hash_parts([survey_id, name, is_validated::TEXT]) AS occurrence_id, survey_id AS event_id, survey_id,
       name, is_validated,
       string_agg(DISTINCT get_current_name(label), ' | ' ORDER BY get_current_name(label)) AS verbatim_labels,
       max(labelled_at) AS labelled_at,
       string_agg(DISTINCT labelled_by, ' | ' ORDER BY labelled_by) AS labelled_by,
       string_agg(DISTINCT model_version, ' | ' ORDER BY model_version) FILTER (model_version != '')
           AS model_versions,
       sum(image_count)::BIGINT AS image_count,
       sum(weighted_count) / any_value(effort) AS images_per_litre,
       if(bool_and(cells_per_image NOT NULL), sum(weighted_count * cells_per_image) / any_value(effort), NULL)
           AS cells_per_litre,
       if(bool_and(biovolume_um3 NOT NULL), sum(weighted_count * biovolume_um3) / any_value(effort), NULL)
           AS um3_per_litre
FROM survey_tallies JOIN scientific_labels USING (model_version, label)
SEMI JOIN surveys USING (survey_id)
LEFT JOIN classified_surveys USING (survey_id)
WHERE name NOT NULL AND NOT is_withheld AND NOT is_camera
GROUP BY survey_id, name, is_validated
