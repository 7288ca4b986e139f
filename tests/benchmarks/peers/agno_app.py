"""Agno's AgentOS on SQLite, with a `read` tool. Arguments: port, the model's URL, a folder."""

import sys
from pathlib import Path

import uvicorn
from agno.agent import Agent
from agno.db.sqlite import SqliteDb
from agno.models.openai import OpenAIChat
from agno.os import AgentOS

port, model_url, folder = int(sys.argv[1]), sys.argv[2], Path(sys.argv[3])


async def read(path: str) -> str:
    """Read a file."""
    return (folder / path).read_text()


agent = Agent(
    id="coder",
    model=OpenAIChat(id="gpt-4.1-mini", base_url=model_url, api_key="none"),
    tools=[read],
    db=SqliteDb(db_file=str(folder / "agno.db")),
    telemetry=False,
)
app = AgentOS(agents=[agent], telemetry=False).get_app()
uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning", access_log=False)
