-- One row per published frame, with the path at which it was read, in forward slashes.
--
-- requires: published_sightings
CREATE TEMP TABLE frame_sources AS
WITH normalized AS (
    SELECT image_id, deployment, replace(source, '\', '/') AS source
    FROM published_sightings WHERE is_first_of_image)
SELECT *, regexp_matches(source, '^(/|[A-Za-z]:/)') AS is_absolute FROM normalized
