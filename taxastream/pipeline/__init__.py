"""The one path from a source's records to stored rows. Start with `runner`, then read `stages`.

- `local`, `retry` and `card_loading` run the pipeline for `classify`, `retry` and `load`.
- `classifier` runs the stages that need a model, and `isolation` survives an input that crashes them.
- `backlog` classifies the images that were stored with no model, which `model_lookup` decides.
- `identification`, `exposures`, `duplicates` and `pending_boxes` decide which stored image an input is.
- `deployment_edits`, `deployment_rename` and `stored_duplicates` correct what is already stored.
"""
