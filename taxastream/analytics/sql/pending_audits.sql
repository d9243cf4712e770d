-- One row per drawn image that has no audit answer yet. The model's label for it must stay hidden.
--
-- requires: audits, current_labels
CREATE TEMP VIEW pending_audits AS
FROM audits WHERE image_id NOT IN (SELECT image_id FROM current_labels WHERE draw NOT NULL)
