-- One row per visit, with its local times. `individual_count` is the highest count that a person gave to one of
-- its frames, else the most boxes in one frame, else null.
--
-- requires: visit_sightings, exported_deployments
CREATE TEMP TABLE visits AS
WITH frame_totals AS (
    SELECT *, sum(individual_count) OVER same_frame AS frame_individual_count,
           sum(box_count) OVER same_frame AS frame_box_count
    FROM visit_sightings
    WINDOW same_frame AS (PARTITION BY visit_id, image_id))
SELECT visit_id, deployment,
       min(captured_at)::TIMESTAMP + to_seconds(any_value(offset_s)) AS starts_at,
       max(captured_at)::TIMESTAMP + to_seconds(any_value(offset_s)) AS ends_at,
       first(model_version ORDER BY is_human_label DESC, captured_at, sighting_id) AS model_version,
       first(label ORDER BY is_human_label DESC, captured_at, sighting_id) AS label,
       bool_or(is_human_label) AS has_human_label,
       bool_and(is_human_label) AS has_only_human_labels,
       string_agg(DISTINCT labelled_by, ' | ' ORDER BY labelled_by) AS labelled_by,
       max(labelled_at) AS labelled_at,
       count(DISTINCT image_id) AS frame_count,
       coalesce(max(frame_individual_count), max(frame_box_count))::BIGINT AS individual_count
FROM frame_totals JOIN exported_deployments USING (deployment)
GROUP BY visit_id, deployment
