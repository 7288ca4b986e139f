"""How others hear of a run: its event log, webhooks and notifications."""
