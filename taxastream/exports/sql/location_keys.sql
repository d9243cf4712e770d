-- One row per deployment and key of a location of it: a name, or coordinates to about 10 m.
--
-- requires: deployments, samples
SELECT name, 'at ' || coalesce(location, name) AS location_key FROM deployments
UNION
SELECT deployment, 'at ' || deployment FROM samples
UNION
SELECT name, [round(latitude, 4), round(longitude, 4)]::TEXT
FROM (SELECT name, latitude, longitude FROM deployments
      UNION SELECT deployment, latitude, longitude FROM samples)
WHERE latitude NOT NULL
