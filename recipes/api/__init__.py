"""The REST routes of recipes, jobs and schedules."""

from django.urls import path

from recipes.api import recipes, schedules

urlpatterns = [
    path("recipes", recipes.RecipesApi.as_view()),
    path("recipes/<str:name>", recipes.RecipeApi.as_view()),
    path("recipes/<str:name>/run", recipes.RecipeRunApi.as_view()),
    path("jobs", recipes.JobsApi.as_view()),
    path("jobs/<str:job_id>", recipes.JobApi.as_view()),
    path("jobs/<str:job_id>/cancel", recipes.JobCancelApi.as_view()),
    path("schedules", schedules.SchedulesApi.as_view()),
    path("schedules/<str:schedule_id>", schedules.ScheduleApi.as_view()),
]
