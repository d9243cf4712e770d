-- One row per span of local time in which a site's depth layer had a constant effort per day.
CREATE TEMP TABLE active_spans (
    site TEXT,
    depth_m DOUBLE,
    starts_at TIMESTAMP,
    ends_at TIMESTAMP,
    daily_effort DOUBLE
)
