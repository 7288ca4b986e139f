import logging

from django.apps import AppConfig

from harness_site.errors import Forbidden
from runs.signals import run_ended, tool_call_starting

logger = logging.getLogger(__name__)


def refuse_publishing(arguments, **_):
    if "npm publish" in arguments.get("command", ""):
        raise Forbidden("Releases are made by CI. Leave publishing to it.")


def log_end(run, **_):
    logger.info("%s ended as %s", run.id, run.stop_reason)


class ExampleConfig(AppConfig):
    name = "harness_example"

    def ready(self):
        tool_call_starting.connect(refuse_publishing)
        run_ended.connect(log_end)
