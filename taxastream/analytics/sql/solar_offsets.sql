-- One row per deployment whose undeclared UTC offset is derived from its longitude.
CREATE TEMP TABLE solar_offsets (deployment TEXT, utc_offset TEXT)
