-- One row per raw sighting that counts, with its site's and sample's columns. It includes sightings next to
-- the selection, which can start an event.
--
-- requires: raw_sightings, add_site_columns
CREATE TEMP VIEW counted_sightings AS FROM add_site_columns(raw_sightings) WHERE is_counted
