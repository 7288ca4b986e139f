from runs.models.briefing import Briefing
from runs.models.changes import ChangeNote, FileChange
from runs.models.consent import Approval, AuditEntry, Grant
from runs.models.delivery import Delivery
from runs.models.leased import Leased
from runs.models.notification import Notification
from runs.models.run import DailySpend, Event, Notice, Question, Run, Steer
from runs.models.schedule import Schedule
from runs.models.workspace import AllowedHost, Workspace

__all__ = [
    "AllowedHost",
    "Approval",
    "AuditEntry",
    "Briefing",
    "ChangeNote",
    "DailySpend",
    "Delivery",
    "Event",
    "FileChange",
    "Grant",
    "Leased",
    "Notice",
    "Notification",
    "Question",
    "Run",
    "Schedule",
    "Steer",
    "Workspace",
]
