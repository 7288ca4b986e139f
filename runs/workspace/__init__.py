"""The user's files: which folders, how they are read and written, the sandbox, and the record of changes."""
