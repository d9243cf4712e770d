-- One row per EcoTaxa sample, which has one volume and a unique name.
--
-- requires: objects, exported_deployments, hash_parts
CREATE TEMP TABLE ecotaxa_samples AS
WITH layers AS (
    SELECT DISTINCT sample_number, deployment_key, is_blurred, public_name,
           coalesce(haul, concat_ws('_', public_name, period)) AS base_name,
           concat(depth_min_m, '-', depth_max_m, 'm') AS layer_name
    FROM objects JOIN exported_deployments USING (deployment)),
name_conflicts AS (
    SELECT *, min(deployment_key) OVER same_name != max(deployment_key) OVER same_name AS is_name_shared,
           count(*) OVER (PARTITION BY deployment_key, base_name) > 1 AS has_several_layers
    FROM layers
    WINDOW same_name AS (PARTITION BY base_name))
SELECT sample_number, public_name,
       CASE WHEN is_blurred THEN 'sample-' || left(hash_parts([deployment_key, base_name, layer_name]), 12)
            ELSE if(is_name_shared, public_name || '_', '')
                 || base_name
                 || if(has_several_layers, '_' || layer_name, '') END AS sample_name
FROM name_conflicts
