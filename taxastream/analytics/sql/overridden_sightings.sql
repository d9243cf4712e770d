-- One row per human label or detection of an overridden image. It takes no pass over `predictions`.
--
-- requires: overridden_images, apply_label_overrides
CREATE TEMP VIEW overridden_sightings AS FROM apply_label_overrides(overridden_images)
