-- One row per labelled image that belongs to an audit's random sample, with its `sampling_probability`.
--
-- A sheet is in random order, so only the prefix that people have worked through is a random sample. Further
-- down, a drawn image has a label only if someone chose it, for example because it was wrong. A label that is
-- inferred from an event holds for its image, but answers no audit.
--
-- requires: labels, current_labels, audits
CREATE TEMP TABLE drawn_images AS
WITH audit_commits AS (
    -- A commit of fewer than 5 images can consist of drawn ones by chance.
    SELECT stored_at, count(DISTINCT image_id) >= 5 OR bool_or(origin = 'console: audit') AS is_conclusive
    FROM labels
    GROUP BY stored_at
    -- A commit with this share of drawn images answers an audit. Any other may hit drawn images by chance.
    HAVING avg((image_id IN (SELECT image_id FROM audits))::INT) >= 0.8),
responses AS (
    SELECT image_id, bool_or(draw NOT NULL) AS is_answer,
           bool_or(draw NOT NULL AND audit_commits.stored_at NOT NULL) AS is_audit_commit,
           bool_or(is_conclusive) AS is_conclusive
    FROM current_labels LEFT JOIN audit_commits USING (stored_at)
    GROUP BY ALL),
sheet_rows AS (
    SELECT audits.*, is_answer, is_answer NOT NULL AS is_labelled,
           count(*) OVER sheet_prefix AS prefix_length,
           avg((is_answer NOT NULL)::INT) OVER sheet_prefix AS labelled_share,
           -- An inconclusive commit answers only where the sheet is at least half labelled up to its row.
           (is_audit_commit AND (is_conclusive OR labelled_share >= 0.5)) IS TRUE AS is_requested,
           count(*) OVER (PARTITION BY draw) AS sheet_length
    FROM audits LEFT JOIN responses USING (image_id)
    WINDOW sheet_prefix AS (PARTITION BY draw ORDER BY position)),
sheet_progress AS (
    -- A sheet is worked through up to the last row at which it is 95% labelled. A run of fewer than 20
    -- labelled rows at its top can be chance, and then holds only chosen images.
    SELECT *,
           coalesce(position <= max(position) FILTER (
               is_requested OR (labelled_share >= 0.95 AND prefix_length >= least(20, sheet_length))
           ) OVER (PARTITION BY draw), false) AS is_reached
    FROM sheet_rows)
SELECT image_id, draw, stored_at AS drawn_at, since, until, is_answer,
       -- Only the images that were labelled on request stand in for those that were skipped.
       inclusion_probability * avg(is_reached::INT) OVER same_period
           * if(is_requested,
                count(*) FILTER (is_requested) OVER same_period
                    / count(*) FILTER (is_requested OR (is_reached AND NOT is_labelled)) OVER same_period,
                1) AS sampling_probability
FROM sheet_progress
WINDOW same_period AS (PARTITION BY draw, deployment, period)
QUALIFY is_reached AND is_labelled
