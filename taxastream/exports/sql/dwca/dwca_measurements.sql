-- One row of extendedmeasurementorfact.csv per known quantity of a survey or a present occurrence. The codes are
-- those of NERC's vocabularies P01 and P06.
--
-- requires: surveys, occurrences, hash_with_salt
CREATE TEMP VIEW dwca_measurements AS
WITH measurement_types (quantity, type_name, type_code, unit_name, unit_code) AS (
    VALUES ('volume', 'Volume of water sampled', 'VOLWBSMP', 'cubic metres', 'MCUB'),
           ('effort', 'Sampling effort', NULL, 'trap-days', NULL),
           ('images', 'Count of images', 'OCOUNT01', 'dimensionless', 'UUUU'),
           ('frames', 'Frames in the event', NULL, 'dimensionless', 'UUUU'),
           ('abundance', 'Abundance', 'SDBIOL01', 'images per litre', 'UCPL'),
           ('cells', 'Abundance of cells', NULL, 'cells per litre', 'UCPL'),
           ('biovolume', 'Biovolume', 'CVOLUKNB', 'cubic micrometres per litre', 'CUPL')),
presences AS (
    SELECT *, hash_with_salt(occurrence_id) AS public_id FROM occurrences WHERE image_count > 0),
measurements AS (
    SELECT survey_id AS event_id, NULL::TEXT AS public_id,
           if(survey_type = 'camera', 'effort', 'volume') AS quantity,
           if(survey_type = 'camera', effort, effort / 1000) AS amount
    FROM surveys
    UNION ALL
    SELECT event_id, public_id,
           unnest([if(event_id = survey_id, 'images', 'frames'), 'abundance', 'cells', 'biovolume']),
           unnest([image_count::DOUBLE, images_per_litre, cells_per_litre, um3_per_litre])
    FROM presences)
SELECT event_id AS eventID,
       public_id AS occurrenceID,
       type_name AS measurementType,
       'http://vocab.nerc.ac.uk/collection/P01/current/' || type_code || '/' AS measurementTypeID,
       round(amount, 15) AS measurementValue,
       unit_name AS measurementUnit,
       'http://vocab.nerc.ac.uk/collection/P06/current/' || unit_code || '/' AS measurementUnitID
FROM measurements JOIN measurement_types USING (quantity)
WHERE amount NOT NULL
ORDER BY eventID, occurrenceID NULLS FIRST, measurementType
