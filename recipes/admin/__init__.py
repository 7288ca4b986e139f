"""The admin of recipes, jobs and schedules. Importing a module registers its models."""

from recipes.admin import recipes, schedules

__all__ = ["recipes", "schedules"]
