"""Utilities that all of iclaudit shares: errors, settings, plug-ins, caching and formatting."""
