"""The course of an audit: read the inputs, plan, run the steps, and build the result."""
