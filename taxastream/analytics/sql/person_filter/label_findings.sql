-- One row per distinct model version, label and hierarchy in `reported_labels`. `finding` is 'person', 'vehicle'
-- or null. `is_check` says that the label identifies what a frame shows, which rules out a person.
CREATE TEMP TABLE label_findings (
    model_version TEXT, label TEXT, finding TEXT, applies_to_plankton BOOL, is_check BOOL, is_unidentified BOOL
)
