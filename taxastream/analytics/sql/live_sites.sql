-- One row per live deployment with effort.
CREATE TEMP TABLE live_sites (
    deployment TEXT,
    silent_days DOUBLE,  -- From its last image to the end of the selected effort.
    has_gap BOOL  -- Whether an inferred outage between two images overlaps the selected range.
)
