"""What a call may do: approvals, grants, allowed hosts, the audit log and budgets."""
