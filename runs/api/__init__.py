"""The REST routes under `/v1/` that need runs."""

from django.urls import path

from runs.api import apply, changes, consent, conversations, runs

urlpatterns = [
    path("runs", runs.RunsApi.as_view()),
    path("runs/<str:run_id>", runs.RunApi.as_view()),
    path("runs/<str:run_id>/events", runs.EventsApi.as_view()),
    path("runs/<str:run_id>/status", runs.StatusApi.as_view()),
    path("runs/<str:run_id>/summary", runs.SummaryApi.as_view()),
    path("runs/<str:run_id>/input", runs.InputApi.as_view()),
    path("runs/<str:run_id>/steer", runs.SteerApi.as_view()),
    path("runs/<str:run_id>/cancel", runs.CancelApi.as_view()),
    path("runs/<str:run_id>/continue", runs.ContinueApi.as_view()),
    path("runs/<str:run_id>/reply", runs.ReplyApi.as_view()),
    path("runs/<str:run_id>/compact", runs.RunCompactApi.as_view()),
    path("runs/<str:run_id>/todos", runs.TodosApi.as_view()),
    path("runs/<str:run_id>/context", runs.ContextApi.as_view()),
    path("runs/<str:run_id>/diff", changes.DiffApi.as_view()),
    path("runs/<str:run_id>/undo", changes.UndoApi.as_view()),
    path("runs/<str:run_id>/apply", apply.ApplyApi.as_view()),
    path("runs/<str:run_id>/check", apply.CheckApi.as_view()),
    path("runs/<str:run_id>/approve", consent.RunApproveApi.as_view()),
    path("runs/<str:run_id>/deny", consent.RunDenyApi.as_view()),
    path("approvals", consent.ApprovalsApi.as_view()),
    path("approvals/<str:approval_id>", consent.ApprovalApi.as_view()),
    path("approvals/<str:approval_id>/approve", consent.ApproveApi.as_view()),
    path("approvals/<str:approval_id>/deny", consent.DenyApi.as_view()),
    path("grants", consent.GrantsApi.as_view()),
    path("grants/<str:grant_id>", consent.GrantApi.as_view()),
    path("conversations", conversations.ConversationsApi.as_view()),
    path("conversations/search", conversations.SearchApi.as_view()),
    path("conversations/cleanup", conversations.CleanupApi.as_view()),
    path("conversations/<str:conversation_id>", conversations.ConversationApi.as_view()),
    path("conversations/<str:conversation_id>/messages", conversations.MessagesApi.as_view()),
    path("conversations/<str:conversation_id>/runs", conversations.ConversationRunsApi.as_view()),
    path("conversations/<str:conversation_id>/export", conversations.ExportApi.as_view()),
    path("conversations/<str:conversation_id>/compact", conversations.CompactApi.as_view()),
    path("conversations/<str:conversation_id>/fork", conversations.ForkApi.as_view()),
    path("webhook-secret", runs.WebhookSecretApi.as_view()),
    path("models", conversations.ModelsApi.as_view()),
]
