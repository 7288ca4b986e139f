"""Real projects, built and tested in the sandbox: `make toolchains`."""
