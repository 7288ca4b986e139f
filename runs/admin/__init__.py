"""The admin of runs, and of all that is theirs. Importing a module registers its models."""

from runs.admin import consent, conversations, runs, webhooks, workspaces

__all__ = ["consent", "conversations", "runs", "webhooks", "workspaces"]
