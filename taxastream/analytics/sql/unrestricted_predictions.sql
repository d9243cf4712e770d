-- One row per prediction, including those that `AnalysisSession.restrict_table` hides from `predictions`.
--
-- fragments: unrestricted_prediction_view
CREATE TEMP VIEW unrestricted_predictions AS FROM {unrestricted_prediction_view}
