-- One row per image that is not public, and whether the export's options allow its file all the same.
--
-- requires: person_statuses
-- parameters: should_include_people
CREATE TEMP VIEW nonpublic_images AS
SELECT image_id, status, $should_include_people AND NOT is_restricted AS is_file_allowed FROM person_statuses
