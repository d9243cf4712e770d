-- One row per uninterrupted span of an exported deployment within the selected dates, in local time.
-- `name_suffix` is '' for a deployment's first span, then '~2' and so on.
CREATE TEMP TABLE operating_spans (
    deployment TEXT, name_suffix TEXT, starts_at TIMESTAMP, ends_at TIMESTAMP, schedule_comment TEXT
)
