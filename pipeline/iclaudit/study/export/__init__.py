"""The export of a learner, with its attacks and its shift search, as a TF Serving SavedModel."""
