-- One row per row of `camera_sightings`, with the label that its burst supports and the start of its event.
CREATE TEMP TABLE event_assignments (
    sighting_id TEXT,
    image_id TEXT,
    period TEXT,
    depth_min_m DOUBLE,
    depth_max_m DOUBLE,
    captured_at TIMESTAMPTZ,
    local_time TIMESTAMP,
    is_human_label BOOL,
    confidence DOUBLE,
    weight FLOAT,
    is_in_selection BOOL,
    site_index INT,
    label_index INT,
    is_event_start BOOL,
    first_image_id TEXT
)
