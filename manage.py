#!/usr/bin/env python
from harness_site.scripts import harness

if __name__ == "__main__":
    harness()
