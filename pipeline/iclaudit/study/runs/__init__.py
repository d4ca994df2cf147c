"""A job graph with cached results: scheduling, executing and storing jobs of any stage."""
