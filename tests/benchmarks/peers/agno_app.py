"""Agno's AgentOS on SQLite. Arguments: port, the model's URL, a folder, and optionally a number of clones in it.

The agent `coder` has a `read` tool. Each clone has an agent of its own, with Agno's file and shell tools.
"""

import logging
import sys
from pathlib import Path

import uvicorn
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS

port, model_url, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])
clones = [folder / f"clone{number}" for number in range(int(sys.argv[4]))] if sys.argv[4:] else []
model = OpenAIChat(id="gpt-4.1-mini", base_url=model_url, api_key="none")
db = SqliteDb(db_file=str(folder / "agno.db"))


async def read(path: str) -> str:
    """Read a file."""
    return (folder / path).read_text()


tools = {"coder": read}
if clones:
    from agno.tools.coding import CodingTools  # Only here, since the other part also compares memory.

    tools = {clone.name: CodingTools(clone, enable_run_shell=True) for clone in clones}
agents = [Agent(id=name, model=model, tools=[tool], db=db, telemetry=False) for name, tool in tools.items()]
app = AgentOS(agents=agents, telemetry=False).get_app()
logging.disable(logging.WARNING)  # It logs each command.
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", access_log=False)
