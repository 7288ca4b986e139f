from harness_site.auth.caller import HOME_CALLER, Permissions
from runs.toolkit import registry
from runs.toolkit.tool import Call, Session


def tools_in(workspace, **permissions):
    """`await use("read", path=...)`: a tool's answer, from JSON arguments, on one connection."""
    caller = HOME_CALLER.replace(workspace=str(workspace), permissions=Permissions(**permissions))
    session = Session()

    async def use(tool_name, /, **arguments):
        tool = registry.get(tool_name)
        return await tool.handler(Call(caller, session), tool.parse(arguments))

    return use
