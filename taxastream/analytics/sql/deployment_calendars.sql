-- One row per declared deployment, with what converts its times and decides whether it was on duty.
CREATE TEMP TABLE deployment_calendars (
    deployment TEXT,
    timeline_start_s BIGINT,  -- Where its segment of the shared timeline starts; see local_time.py.
    utc_offset_us BIGINT,
    active_start_s INT,  -- The second of the day at which its active hours start.
    active_duration_s INT
)
