"""What was said, and to which model."""
