-- One row per sighting that the export may publish.
--
-- requires: scoped_sightings, withheld_images
CREATE TEMP VIEW published_sightings AS FROM scoped_sightings ANTI JOIN withheld_images USING (image_id)
