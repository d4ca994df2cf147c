"""Schedules jobs and stores their results, without knowing what a stage does."""
