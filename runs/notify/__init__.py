"""How a run reports what happens: its event log, webhooks and notifications."""
