from harness_site.auth.caller import Scope
from harness_site.errors import Invalid
from harness_site.text import Json, new_id
from mcp_gateway.server import subscriptions
from mcp_gateway.server.connection import current_request
from runs import shapes
from runs.models import Run
from runs.services.status import run_status
from runs.toolkit import registry
from runs.toolkit.tool import Call, Tier


@registry.tool(tier=Tier.SAFE, scope=Scope.RUNS_READ, read_only=True, catalog=False, tags=("runs",))
async def subscribe_run(call: Call, args: shapes.RunRef) -> Json:
    """For programs: get run/event and run/completed notifications on the GET stream."""
    request = current_request.get(None)
    if not request or request.connection.session is not call.session:
        raise Invalid("Only an MCP client can subscribe. Use wait_for_run.")
    status = await run_status(caller=call.caller, run_id=args.run_id)
    if status.status in Run.ENDED:
        return {"already_completed": True, **subscriptions.run_outcome(status)}
    subscriptions.notify_run_changes(request.connection, call.caller, status)
    endpoint = request.channel.path
    return {"stream_id": new_id("stream"), "run_id": status.run_id, "status": status.status, "sse_endpoint": endpoint}
