"""Carry out plans, with no model."""
