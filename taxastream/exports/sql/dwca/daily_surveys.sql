-- One row per local day on which a plankton camera had effort or an image, in the columns of `surveys`.
--
-- requires: effort_intervals, survey_tallies, exported_deployments, hash_parts
CREATE TEMP VIEW daily_surveys AS
WITH active_days AS (
    SELECT deployment, period, effort
    FROM effort_intervals JOIN exported_deployments USING (site)
    WHERE daily_effort NOT NULL
    UNION ALL
    SELECT deployment, strftime(starts_at, '%Y-%m-%d'), NULL FROM survey_tallies WHERE NOT has_haul)
SELECT hash_parts([deployment_key, period]) AS survey_id, deployment, 'day' AS survey_type,
       period AS event_date, period::TIMESTAMP AS starts_at, period::TIMESTAMP AS ends_at, sum(effort) AS effort,
       depth_m AS depth_min_m, depth_m AS depth_max_m, latitude, longitude, site_uncertainty_m AS uncertainty_m
FROM active_days JOIN exported_deployments USING (deployment)
WHERE NOT is_camera
GROUP BY ALL
