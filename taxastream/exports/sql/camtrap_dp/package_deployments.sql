-- One row per Camtrap DP deployment. The standard takes its length for its effort, so an outage splits one.
--
-- requires: operating_spans, exported_deployments
CREATE TEMP VIEW package_deployments AS
SELECT *, public_name || name_suffix AS package_deployment_id
FROM operating_spans JOIN exported_deployments USING (deployment)
