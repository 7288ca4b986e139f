"""Keeps a command from leaving hooks or settings that git would later run outside the sandbox."""
