"""Risk when the task distribution drifts."""
