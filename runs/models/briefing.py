from django.db import models

from conversations.models import Conversation


class Briefing(models.Model):
    """The workspace description sent to the model when the conversation began. Each request starts with it."""

    conversation = models.OneToOneField(Conversation, models.CASCADE, primary_key=True, related_name="+")
    sections = models.JSONField(help_text="Texts, by their heading.")

    def __str__(self) -> str:
        return str(self.pk)
