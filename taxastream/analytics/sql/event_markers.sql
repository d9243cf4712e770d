-- One row per selected sighting that starts an event, or that is a site's first of an event. Without image
-- ids, it takes a fraction of the time and memory of `event_assignments`.
CREATE TEMP TABLE event_markers (
    site_index INT,
    label_index INT,
    is_event_start BOOL,
    adds_to_rate BOOL,  -- Whether it is its site's first sighting of the event, and the site has effort.
    local_time TIMESTAMP,  -- Null by sample.
    sample_period TEXT  -- Null unless by sample.
)
