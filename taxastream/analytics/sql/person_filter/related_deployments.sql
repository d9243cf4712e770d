-- One row per deployment or location that shares a location with `deployment_names`, which may be former names.
--
-- requires: deployments
-- parameters: deployment_names
WITH selected AS (FROM deployments WHERE list_has_any($deployment_names, [name] || coalesce(former_names, [])))
SELECT name FROM selected
UNION SELECT location FROM selected WHERE location NOT NULL
UNION SELECT name FROM deployments
      WHERE list_contains($deployment_names, location)
          OR location IN (SELECT coalesce(location, name) FROM selected)
