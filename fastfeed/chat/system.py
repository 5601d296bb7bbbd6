"""Give every conversation the same system prompt."""

from fastfeed.chat.account import Account, Reason
from fastfeed.chat.conversation import Conversation

REPLACED = Reason(
    "conversation", "have a system prompt of their own, which is replaced", "to keep it, leave out `system` or --system"
)


def with_system(conversation: Conversation, system: str, account: Account) -> Conversation:
    """The same answers are learnt as without it. An empty prompt is a turn too, so a template adds none of its own."""
    messages = conversation.messages
    own = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    if any(message["content"] not in ("", system) for message in messages[:own]):
        account.add(REPLACED, conversation.place)
    first = (messages[0] if own else {}) | {"role": "system", "content": system}
    first_learnt = max(conversation.first_learnt, 1) + 1 - own
    return conversation._replace(messages=[first, *messages[own:]], first_learnt=max(first_learnt, 0))
