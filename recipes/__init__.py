"""Execute plans, with no model."""
