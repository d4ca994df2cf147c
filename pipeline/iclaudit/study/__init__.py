"""A researcher's question about a learner, over many prompts."""
