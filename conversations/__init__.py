"""Conversations, and the models and providers that they are sent to."""
