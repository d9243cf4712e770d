"""One reader per instrument or file format. `sources.registry` lists them."""
