"""Figures, findings and pages."""
