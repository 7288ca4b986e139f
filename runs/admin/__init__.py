"""The admin of the runs app. Importing a module registers its models."""

from runs.admin import consent, conversations, runs, webhooks, workspaces

__all__ = ["consent", "conversations", "runs", "webhooks", "workspaces"]
