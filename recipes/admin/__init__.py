"""The admin of recipes, jobs and schedules. Importing a module registers its models."""

from recipes.admin import jobs, recipes, schedules

__all__ = ["jobs", "recipes", "schedules"]
