"""The admin's permissions that a colleague needs for a call, as they would to do the same on a page."""

from harness_site.auth.caller import Scope
from harness_site.auth.rights import SUPERUSER, rights_check
from runs.toolkit.tool import HARNESS_APP, Call, Tool

RUNNING = "runs.add_run"
_BY_TOOL = {
    **dict.fromkeys(("start_run", "continue_run", "spawn_agent"), (RUNNING,)),
    **dict.fromkeys(
        ("list_conversations", "get_conversation", "search_conversations"), ("conversations.view_conversation",)
    ),
    "compact_conversation": ("conversations.change_conversation",),
    "fork_conversation": ("conversations.add_conversation",),
    "cron_create": ("runs.add_schedule", RUNNING),
    "cron_list": ("runs.view_schedule",),
    "cron_delete": ("runs.delete_schedule",),
    "run_recipe": ("recipes.add_job",),
    # Their operations read and change recipes, jobs and apps without the checks of an admin page.
    **dict.fromkeys(("wh_cortex", "wh_do"), (SUPERUSER,)),
}
_BY_SCOPE = {Scope.RUNS_READ: ("runs.view_run",), Scope.RUNS_WRITE: ("runs.change_run",)}


async def call_rights_check(call: Call, tool: Tool) -> None:
    own = _BY_TOOL.get(tool.name, _BY_SCOPE.get(tool.scope, ())) if tool.app == HARNESS_APP else ()
    await rights_check(call.caller, "recipes.add_job" if call.session.is_plan else RUNNING, *own)
