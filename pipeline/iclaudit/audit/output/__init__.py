"""Renders an audit's result as terminal text, JSON, CSV and an HTML page."""
