"""Prompts for in-context learning, and the task families (distributions) that they come from."""
