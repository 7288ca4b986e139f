from typing import Annotated

from msgspec import Meta, Struct
from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.db import on_loop
from harness_site.rest.api import PageQuery, endpoint
from recipes import schedules
from recipes.schedules import ScheduleRequest, ScheduleView
from runs.toolkit.tool import Args


class SchedulePage(Struct):
    schedules: list[ScheduleView]
    next_cursor: str | None


class ScheduleChange(Args):
    enabled: bool | None = None
    cron: Annotated[str, Meta(max_length=200)] = ""
    timezone: Annotated[str, Meta(max_length=64)] = ""
    name: Annotated[str, Meta(max_length=200)] = ""


class SchedulesApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: PageQuery) -> SchedulePage:
        """List schedules, newest first."""
        page, cursor = schedules.schedule_list(caller=caller, limit=query.limit, cursor=query.cursor)
        return SchedulePage(list(map(ScheduleView.of, page)), cursor)

    @endpoint(201)
    def post(self, caller: Caller, body: ScheduleRequest) -> ScheduleView:
        """Start a run or a recipe at set times, as this key."""
        return ScheduleView.of(on_loop(schedules.schedule_create(caller=caller, request=body)))


class ScheduleApi(APIView):
    @endpoint()
    def get(self, caller: Caller, schedule_id: str) -> ScheduleView:
        """One schedule."""
        return ScheduleView.of(schedules.schedule_get(caller=caller, schedule_id=schedule_id))

    @endpoint()
    def patch(self, caller: Caller, schedule_id: str, body: ScheduleChange) -> ScheduleView:
        """Pause, resume or rename it, or change its times."""
        changed = schedules.schedule_update(
            caller=caller,
            schedule_id=schedule_id,
            enabled=body.enabled,
            cron=body.cron,
            zone=body.timezone,
            name=body.name,
        )
        return ScheduleView.of(changed)

    @endpoint(204)
    def delete(self, caller: Caller, schedule_id: str) -> None:
        """Delete it. Work that it has started continues."""
        schedules.schedule_delete(caller=caller, schedule_id=schedule_id)
