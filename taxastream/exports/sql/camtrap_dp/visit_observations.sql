-- One event-level observation per visit.
--
-- requires: visits, observation_labels, package_deployments, format_iso_time
CREATE TEMP VIEW visit_observations AS
SELECT visit_id AS observationID, package_deployment_id AS deploymentID, visit_id AS eventID,
       format_iso_time(visit.starts_at, utc_offset) AS eventStart,
       format_iso_time(visit.ends_at, utc_offset) AS eventEnd,
       'event' AS observationLevel, observation_type AS observationType, name AS scientificName,
       individual_count AS count,
       if(has_only_human_labels, 'human', 'machine') AS classificationMethod,
       CASE WHEN has_only_human_labels THEN labelled_by
            WHEN model_version = '' THEN 'detector'
            ELSE 'taxastream model ' || model_version END AS classifiedBy,
       if(has_only_human_labels, format_iso_time(labelled_at, 'Z'), NULL) AS classificationTimestamp,
       'label:' || get_current_name(label) AS observationTags
FROM (FROM visits JOIN observation_labels USING (model_version, label)) visit
ASOF JOIN package_deployments span ON span.deployment = visit.deployment AND visit.starts_at >= span.starts_at
