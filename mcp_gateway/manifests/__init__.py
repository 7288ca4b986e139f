"""Apps that a `webharness.yml` declares: reading one, and hosting it."""
