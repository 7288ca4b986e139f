"""`harness doctor`."""
