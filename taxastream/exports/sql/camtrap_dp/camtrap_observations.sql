-- The rows of observations.csv, with every column of the 1.0.2 schema in its order.
--
-- requires: unsorted_observations
CREATE TEMP VIEW camtrap_observations AS
SELECT observationID, deploymentID, mediaID, eventID, eventStart, eventEnd, observationLevel, observationType,
       NULL AS cameraSetupType, scientificName, count, NULL AS lifeStage, NULL AS sex, NULL AS behavior,
       NULL AS individualID, NULL AS individualPositionRadius, NULL AS individualPositionAngle,
       NULL AS individualSpeed, bboxX, bboxY, bboxWidth, bboxHeight, classificationMethod, classifiedBy,
       classificationTimestamp, classificationProbability, observationTags, observationComments
FROM unsorted_observations
ORDER BY deploymentID, eventStart, observationLevel, observationID
