"""What a call may do: approvals, grants, the audit log and budgets."""
