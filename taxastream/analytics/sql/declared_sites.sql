-- One row per scanned deployment, with its effort as declared, before its data are checked for completeness.
CREATE TEMP TABLE declared_sites (
    deployment TEXT,
    site TEXT,  -- The name under which it is reported: its own, its station's or its location's.
    location TEXT,
    station TEXT,  -- Null unless it is pooled with cameras that watch its location at the same time.
    is_camera BOOL,
    daily_effort DOUBLE,  -- Trap-days or litres per active day. Null if its effort does not come from time.
    is_excluded BOOL,
    is_selected BOOL,
    depth_m DOUBLE,
    pixel_um DOUBLE,
    latitude DOUBLE,
    longitude DOUBLE
)
