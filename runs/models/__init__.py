from runs.models.changes import ChangeNote, FileChange
from runs.models.consent import Approval, AuditEntry, Grant
from runs.models.leased import Leased
from runs.models.run import DailySpend, Event, Question, Run, Steer
from runs.models.workspace import Workspace

__all__ = [
    "Approval",
    "AuditEntry",
    "ChangeNote",
    "DailySpend",
    "Event",
    "FileChange",
    "Grant",
    "Leased",
    "Question",
    "Run",
    "Steer",
    "Workspace",
]
