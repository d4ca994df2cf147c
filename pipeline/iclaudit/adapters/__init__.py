"""Turns whatever the user names as the model into one that we can call."""
