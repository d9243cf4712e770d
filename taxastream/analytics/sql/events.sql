-- One row per independent event that starts in the selection: its first sighting.
--
-- requires: event_sightings
CREATE TEMP VIEW events AS FROM event_sightings WHERE is_event_start AND is_in_selection
