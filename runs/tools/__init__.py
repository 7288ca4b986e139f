"""The built-in tools. The registry imports every module here."""
