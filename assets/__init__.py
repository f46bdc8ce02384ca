"""Dagster assets, checks, jobs, schedules and sensors: thin calls into the core."""
