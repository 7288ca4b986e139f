from django.db import models

from conversations.models import Conversation


class Briefing(models.Model):
    """What the model was told of its workspace when the conversation began. Each request starts with it."""

    conversation = models.OneToOneField(Conversation, models.CASCADE, primary_key=True, related_name="+")
    sections = models.JSONField(help_text="Texts, by their heading.")

    def __str__(self) -> str:
        return str(self.pk)
