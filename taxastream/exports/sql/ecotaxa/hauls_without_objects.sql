-- One row per counted haul that has no image.
--
-- requires: counted_water_samples, exported_deployments, objects
CREATE TEMP VIEW hauls_without_objects AS
SELECT DISTINCT deployment, haul
FROM counted_water_samples
SEMI JOIN exported_deployments USING (deployment)
ANTI JOIN objects USING (deployment, haul)
