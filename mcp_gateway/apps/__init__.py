"""Apps, which offer capabilities. Django imports this package before the models, so it must import nothing."""
