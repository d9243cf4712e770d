-- One row per deployment with a declared operating time: its local start and end, within the selected dates.
CREATE TEMP TABLE declared_periods (deployment TEXT, starts_at TIMESTAMP, ends_at TIMESTAMP)
