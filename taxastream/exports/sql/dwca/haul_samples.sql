-- One row per counted water sample. Its `survey_id` is that of its haul's layer, and holds the sample's own
-- depths, so a depth that is declared for the deployment later does not change it.
--
-- requires: counted_water_samples, exported_deployments, hash_parts
CREATE TEMP VIEW haul_samples AS
SELECT counted_water_samples.*,
       hash_parts([deployment_key, haul, depth_min_m::TEXT, depth_max_m::TEXT]) AS survey_id
FROM counted_water_samples JOIN exported_deployments USING (deployment)
WHERE NOT is_camera
