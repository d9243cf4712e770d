-- One row per visit with a scientific name. A visit is one occurrence whoever has labelled its frames, so its id
-- does not depend on the validation status.
--
-- requires: visits, scientific_labels, exported_deployments, hash_parts
-- parameters: default_identifier
CREATE TEMP VIEW visit_occurrences AS
SELECT hash_parts([visit_id]) AS occurrence_id, visit_id AS event_id, hash_parts([deployment_key]) AS survey_id,
       name, has_human_label AS is_validated, get_current_name(label) AS verbatim_labels, labelled_at,
       coalesce(labelled_by, $default_identifier::TEXT) AS labelled_by, model_version AS model_versions,
       frame_count AS image_count, individual_count
FROM visits JOIN scientific_labels USING (model_version, label) JOIN exported_deployments USING (deployment)
WHERE name NOT NULL
