"""A recipe, workspace or server cannot be deleted while a schedule needs it."""

from collections.abc import Iterable

from harness_site.auth.caller import Caller, Scope
from harness_site.errors import Conflict
from runs.models import Schedule


def unscheduled_check(caller: Caller, name: str, schedules: Iterable[Schedule]) -> None:
    """`schedules` are the schedules that depend on the object called `name`."""

    def shown(schedule: Schedule) -> str:
        is_visible = caller.can(Scope.ADMIN) or (caller.can(Scope.RUNS_READ) and schedule.tenant == caller.tenant)
        return f"“{schedule.name}” ({schedule.id})" if is_visible else "one that this key cannot see"

    if users := ", ".join(dict.fromkeys(map(shown, schedules))):
        raise Conflict(f"{name} was not deleted. First delete the schedules that use it: {users}.", code="in_use")
