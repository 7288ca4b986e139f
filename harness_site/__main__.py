from harness_site.scripts import harness

harness()
