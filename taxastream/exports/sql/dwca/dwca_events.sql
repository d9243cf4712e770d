-- One row of event.csv per survey and per visit. A visit repeats its survey's position, which GBIF does not look
-- up in the parent event.
--
-- requires: surveys, visits, occurrences, exported_deployments
-- requires: format_iso_time, blur_coordinate, add_blur_uncertainty
-- parameters: visit_remarks, blur_remarks
CREATE TEMP VIEW dwca_events AS
WITH survey_and_visit_events AS (
    SELECT survey_id AS event_id, survey_id, NULL AS visit_date FROM surveys
    UNION ALL
    SELECT visit_id, survey_id,
           format_iso_time(starts_at, utc_offset)
               || if(ends_at > starts_at, '/' || format_iso_time(ends_at, utc_offset), '')
    FROM visits JOIN occurrences ON event_id = visit_id JOIN exported_deployments USING (deployment))
SELECT event_id AS eventID,
       nullif(survey_id, event_id) AS parentEventID,
       CASE WHEN event_id != survey_id THEN 'Observation'
            WHEN survey_type = 'camera' THEN 'Deployment'
            ELSE 'Sample' END AS eventType,
       if(is_blurred, NULL, concat_ws(': ', deployment, haul)) AS fieldNumber,
       coalesce(visit_date, event_date) AS eventDate,
       if(survey_type = 'camera', 'camera trap', 'plankton imaging') AS samplingProtocol,
       if(event_id = survey_id, round(effort, 12), NULL) AS sampleSizeValue,
       if(sampleSizeValue IS NULL, NULL, if(survey_type = 'camera', 'trap-days', 'litres')) AS sampleSizeUnit,
       if(is_partly_imaged,
          'Only part of the sample was imaged. Take Abundance from the measurements, and do not divide '
              || 'organismQuantity by sampleSizeValue',
          NULL) AS samplingEffort,
       if(event_id = survey_id, NULL, $visit_remarks) AS eventRemarks,
       if(survey_type = 'sample', NULL, location_id) AS locationID,
       if(location = deployment, NULL, public_location) AS locality,
       blur_coordinate(surveys.latitude, 90, is_blurred) AS decimalLatitude,
       blur_coordinate(surveys.longitude, 180, is_blurred) AS decimalLongitude,
       'EPSG:4326' AS geodeticDatum,
       add_blur_uncertainty(uncertainty_m, is_blurred) AS coordinateUncertaintyInMeters,
       depth_min_m AS minimumDepthInMeters,
       depth_max_m AS maximumDepthInMeters,
       if(is_blurred, $blur_remarks, NULL) AS dataGeneralizations,
       if(is_blurred, 'Exact place and its names, to protect a sensitive taxon', NULL) AS informationWithheld
FROM survey_and_visit_events JOIN surveys USING (survey_id) JOIN exported_deployments USING (deployment)
ORDER BY deployment_key, starts_at, survey_id, visit_date NULLS FIRST, event_id
