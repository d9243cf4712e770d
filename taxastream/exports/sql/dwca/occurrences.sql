-- One row per occurrence. An absence has an `image_count` of 0.
--
-- requires: plankton_occurrences, visit_occurrences, absences
CREATE TEMP TABLE occurrences AS
FROM plankton_occurrences UNION ALL BY NAME FROM visit_occurrences UNION ALL BY NAME FROM absences
