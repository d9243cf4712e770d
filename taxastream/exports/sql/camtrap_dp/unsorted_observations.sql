-- One row per observation. It is a table, since joining and sorting in one query would need the memory for both.
--
-- requires: sighting_observations, other_box_observations, visit_observations
CREATE TEMP TABLE unsorted_observations AS
FROM sighting_observations
UNION ALL BY NAME FROM other_box_observations
UNION ALL BY NAME FROM visit_observations
