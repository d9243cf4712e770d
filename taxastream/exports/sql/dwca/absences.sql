-- One row per survey and taxon that each of its models had learned, and within which nothing was seen. A camera
-- or a day with no image gets none: its card may not be loaded, or its outage not declared. An absence has the id
-- of the model's occurrence, which it becomes if an image comes late.
--
-- requires: survey_tallies, surveys, incomplete_surveys, deployment_models, scientific_labels, hash_parts
-- build if: should_list_absences
-- empty columns: occurrence_id TEXT
CREATE TEMP VIEW absences AS
WITH survey_models AS (
    SELECT survey_id, model_version FROM survey_tallies
    UNION
    SELECT survey_id, model_version FROM surveys JOIN deployment_models USING (deployment)
    WHERE survey_type = 'sample' AND survey_id NOT IN (SELECT survey_id FROM survey_tallies)),
conclusive_surveys AS (
    SELECT survey_id, list_sort(list(DISTINCT model_version)) AS survey_versions
    FROM survey_models
    SEMI JOIN (FROM surveys WHERE survey_type = 'sample' OR effort NOT NULL) USING (survey_id)
    ANTI JOIN incomplete_surveys USING (survey_id)
    GROUP BY ALL),
learned_names AS (
    SELECT name, list(DISTINCT model_version) AS learning_versions
    FROM scientific_labels WHERE is_learned AND kind = 'organism' AND name NOT NULL GROUP BY ALL),
detectable_names AS (
    SELECT survey_versions, name
    FROM (SELECT DISTINCT survey_versions FROM conclusive_surveys) CROSS JOIN learned_names
    WHERE list_has_all(learning_versions, survey_versions)),
present_names AS (
    SELECT survey_id, unnest(implied_names) AS name
    FROM survey_tallies JOIN scientific_labels USING (model_version, label))
SELECT hash_parts([survey_id, name, 'false']) AS occurrence_id, survey_id AS event_id, survey_id, name,
       false AS is_validated, array_to_string(survey_versions, ' | ') AS model_versions, 0 AS image_count
FROM conclusive_surveys JOIN detectable_names USING (survey_versions)
ANTI JOIN present_names USING (survey_id, name)
