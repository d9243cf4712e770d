"""The Delta tables of a workspace: exactly-once writes, queries, maintenance, repair and backup."""
