-- Whether a deployment's rows are read: it is selected, or shares its location, and so its events, with a
-- selected one. `scanned_deployments` is null if all are selected.
--
-- parameters: scanned_deployments
CREATE TEMP MACRO is_scanned_deployment(deployment_name) AS
    $scanned_deployments IS NULL OR deployment_name IN $scanned_deployments::TEXT[]
