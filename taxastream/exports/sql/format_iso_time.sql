-- A time in ISO 8601, from its clock reading and the offset to append, such as '+02:00' or 'Z'.
CREATE TEMP MACRO format_iso_time(clock_reading, utc_offset) AS
    strftime(clock_reading::TIMESTAMP, '%Y-%m-%dT%H:%M:%S') || utc_offset
