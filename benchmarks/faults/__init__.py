"""Streams known images through real Kafka, Ray and Delta, injects faults, and compares the stored ids."""
