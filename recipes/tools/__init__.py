"""The tools of this app. The registry imports every module here."""
