"""Copy a conversation, with its settings, to try a different approach."""

import msgspec

from conversations.models import Conversation
from conversations.services import fork_prepare
from harness_site.auth.caller import Caller
from harness_site.db import db
from runs.services.settings import conversation_settings


async def conversation_fork(*, caller: Caller, conversation_id: str) -> tuple[Conversation, int]:
    """The new conversation, and the number of its messages."""
    kept = await db(conversation_settings, tenant=caller.tenant, conversation_id=conversation_id)
    fork = await fork_prepare(caller=caller, conversation_id=conversation_id, inherited=msgspec.to_builtins(kept))
    await db(fork.show)
    return fork.conversation, fork.message_count
