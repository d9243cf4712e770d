"""Sends records to Kafka, and reads them back exactly once."""
