-- One row per span in which a live plankton camera with effort sent no images, in local time.
CREATE TEMP TABLE inferred_outages (deployment TEXT, starts_at TIMESTAMP, ends_at TIMESTAMP)
