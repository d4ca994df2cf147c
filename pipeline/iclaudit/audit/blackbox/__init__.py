"""Models that can only be run: their adapters, and the proof and searches for any model."""
