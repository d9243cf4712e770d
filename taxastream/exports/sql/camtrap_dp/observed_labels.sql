-- The rows of `observation_labels` that a published sighting or a visit has.
--
-- requires: observation_labels, published_sightings, visits
CREATE TEMP TABLE observed_labels AS
FROM observation_labels
SEMI JOIN (SELECT model_version, label FROM published_sightings UNION SELECT model_version, label FROM visits)
    USING (model_version, label)
