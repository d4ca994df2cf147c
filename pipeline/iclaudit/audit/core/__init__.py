"""The basic types of an audit: contexts, edits, threats, goals, models, searches and proofs."""

from iclaudit.tables.context import Column, Context, Sources

__all__ = ["Column", "Context", "Sources"]
