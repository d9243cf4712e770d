-- A coordinate's uncertainty in whole metres, with that of any blurring. It is null if there is none.
--
-- parameters: blur_uncertainty_m
CREATE TEMP MACRO add_blur_uncertainty(uncertainty_m, is_blurred) AS
    nullif(ceil(coalesce(uncertainty_m, 0))::BIGINT + if(is_blurred, $blur_uncertainty_m, 0), 0)
