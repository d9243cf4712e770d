-- One row per survey: a unit of sampling with its effort, which becomes a top-level Darwin Core event. Its
-- coordinates are not blurred yet.
--
-- requires: haul_surveys, daily_surveys, camera_surveys
CREATE TEMP TABLE surveys AS
FROM haul_surveys UNION ALL BY NAME FROM daily_surveys UNION ALL BY NAME FROM camera_surveys
