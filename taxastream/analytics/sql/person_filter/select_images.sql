-- One row per image within the given bounds, of which a null one does not apply. A removed image is included,
-- since an export with `as_of` may hold it. `needs_check` is true for a camera trap's frame. A message's
-- `instrument` is free text, so any value but a plankton instrument's may name a camera trap.
-- `current_relation` and `past_relation` name `predictions` and `past_predictions`, or subsets of them.
--
-- requires: deployments, camera_deployments
-- parameters: camera_instrument, plankton_instruments, crop_model_versions
CREATE TEMP MACRO select_images(
    start_time := NULL, end_time := NULL, deployment_names := NULL,
    current_relation := 'predictions', past_relation := 'past_predictions'
) AS TABLE
WITH current_images AS NOT MATERIALIZED (
    SELECT image_id, deployment, captured_at, instrument, model_version FROM query_table(current_relation)
    WHERE (start_time IS NULL OR captured_at BETWEEN start_time AND end_time)
        AND (deployment_names IS NULL OR list_contains(deployment_names, deployment))),
past_images AS (
    SELECT image_id, deployment, captured_at, instrument, model_version FROM query_table(past_relation)
    WHERE (start_time IS NULL OR captured_at BETWEEN start_time AND end_time)
        AND (deployment_names IS NULL OR list_contains(deployment_names, deployment))),
all_images AS (
    FROM current_images
    UNION ALL
    SELECT DISTINCT ON (image_id) * FROM past_images ANTI JOIN current_images USING (image_id))
SELECT image_id, get_base_id(image_id) AS exposure_id, captured_at, coalesce(location, deployment) AS station,
       CASE WHEN kind NOT NULL THEN kind = $camera_instrument
            WHEN deployment IN (FROM camera_deployments) THEN true
            WHEN ml_per_frame NOT NULL THEN false
            WHEN instrument = $camera_instrument THEN true
            WHEN list_contains($plankton_instruments, instrument) THEN false
            ELSE coalesce(NOT list_contains($crop_model_versions::TEXT[], model_version), true)
       END AS needs_check
FROM all_images
LEFT JOIN (SELECT name AS deployment, kind, location, ml_per_frame FROM deployments) USING (deployment)
