-- One row per sighting of an exported deployment, withheld or not.
--
-- requires: sightings, exported_deployments
CREATE TEMP VIEW scoped_sightings AS FROM sightings SEMI JOIN exported_deployments USING (deployment)
