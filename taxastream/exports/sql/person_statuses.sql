-- One row per image that `PersonFilter` does not find public, whatever dates are selected.
CREATE TEMP TABLE person_statuses (image_id TEXT, status TEXT, is_restricted BOOL)
