-- One row per independent event of an animal whose frames are all withheld.
--
-- requires: events, exported_deployments, label_taxa, visits, hash_private_id
CREATE TEMP VIEW withheld_events AS
SELECT event_id
FROM events JOIN exported_deployments USING (deployment) JOIN label_taxa USING (model_version, label)
WHERE kind = 'organism' AND hash_private_id(event_id, is_blurred) NOT IN (SELECT visit_id FROM visits)
