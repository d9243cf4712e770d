-- One row per counted and selected image, or per human label or detection where the image has those.
--
-- requires: counted_sightings
CREATE TEMP VIEW sightings AS FROM counted_sightings WHERE is_in_selection
