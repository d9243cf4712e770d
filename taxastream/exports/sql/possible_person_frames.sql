-- One row per frame with weak evidence of a person and no animal, which would be published as blank. Weak
-- evidence must not remove an animal.
--
-- requires: person_statuses, sightings, label_taxa
-- build if: should_withhold_possible_people
-- empty columns: image_id TEXT
CREATE TEMP VIEW possible_person_frames AS
WITH candidates AS (SELECT image_id FROM person_statuses WHERE status = 'possible_person')
FROM candidates
EXCEPT
SELECT image_id
FROM sightings SEMI JOIN candidates USING (image_id) JOIN label_taxa USING (model_version, label)
WHERE kind IN ('organism', 'unidentified')
    OR (kind = 'unclassified' AND boxes_id NOT NULL)
