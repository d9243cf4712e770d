-- The name of a depth layer, such as '0-10', or '5' for a single depth, or '' for none.
CREATE TEMP MACRO format_depth_layer(min_depth, max_depth) AS
concat_ws('-', min_depth, nullif(max_depth, min_depth))
