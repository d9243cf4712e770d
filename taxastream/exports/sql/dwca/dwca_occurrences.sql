-- One row of occurrence.csv per occurrence. `occurrenceID` is salted, since it must be unique among publishers.
--
-- requires: occurrences, scientific_taxa, surveys, hash_with_salt
-- parameters: software_version
CREATE TEMP VIEW dwca_occurrences AS
SELECT event_id AS eventID,
       hash_with_salt(occurrence_id) AS occurrenceID,
       'MachineObservation' AS basisOfRecord,
       if(image_count > 0, 'present', 'absent') AS occurrenceStatus,
       name AS scientificName,
       name_id AS scientificNameID,
       rank AS taxonRank,
       kingdom, phylum, "class", "order", family, genus,
       verbatim_labels AS verbatimIdentification,
       if(survey_type = 'camera', least(image_count, 1), image_count) AS organismQuantity,
       if(survey_type = 'camera', 'independent events', 'images') AS organismQuantityType,
       individual_count AS individualCount,
       if(is_validated, 'ValidatedByHuman', 'PredictedByMachine') AS identificationVerificationStatus,
       if(is_validated, labelled_by, NULL) AS identifiedBy,
       if(is_validated, strftime(labelled_at, '%Y-%m-%d'), NULL) AS dateIdentified,
       'taxastream ' || $software_version || coalesce(', model ' || nullif(model_versions, ''), '')
           AS identificationReferences
FROM occurrences JOIN scientific_taxa USING (name) JOIN surveys USING (survey_id)
ORDER BY starts_at, event_id, name, is_validated
