-- One row per image that is omitted together with its observations.
--
-- requires: person_statuses, possible_person_frames
-- parameters: should_include_people
CREATE TEMP TABLE withheld_images AS
SELECT image_id FROM person_statuses WHERE status = 'person' AND NOT $should_include_people
UNION ALL
FROM possible_person_frames
