"""A list of messages, in any of the usual spellings, as a chat template takes it."""

from typing import Any

from truefit.recipes.finetune import json_files
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.tables import is_empty, key_of, text_in, truth_of
from truefit.recipes.finetune.wording import listed, quoted

Message = dict[str, Any]

SCORED = "weight"  # 0 on an answer that is only context. It is not shown to the template

_ROLES = ("system", "developer", "user", "assistant", "tool")
_OTHER_ROLES = {
    **dict.fromkeys(("human",), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
_NAMES = {"role": "role", "from": "role", "content": "content", "value": "content", "tool_calls": "tool_calls"}
# What trainers call the switch for a message's loss, and its value when that is on.
_SWITCHES = dict.fromkeys(("weight", "train", "training", "loss", "loss_mask", "label"), True) | {"masked": False}
_NOT_HONOURED = ("train_detail", "training_detail", "loss_scale", "mask", "images", "audio")
_MOST_MESSAGES = 10_000


def decoded(value: Any) -> Any:
    """A table holds a list or an object as its JSON."""
    return json_files.parsed(value) if isinstance(value, str) and value.lstrip()[:1] in ("[", "{") else value


def messages_in(row: dict[str, Any], key: str) -> list[Message]:
    value = decoded(row[key])
    value = [value] if isinstance(value, dict) else value
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise BadSample(f'its {quoted(key)} must be a list, as in [{{"role": "user", "content": "..."}}, ...]')
    if len(value) > _MOST_MESSAGES:
        raise BadSample(f"it has over {_MOST_MESSAGES:,} messages, the limit")
    messages = []
    for number, message in enumerate(value, 1):
        try:
            messages.append(_message(message))
        except BadSample as cause:
            raise BadSample(f"in message {number}, {cause}") from None
    return messages


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and SCORED not in message


def as_context(messages: list[Message]) -> list[Message]:
    return [message | {SCORED: 0} if is_scored(message) else message for message in messages]


def _message(given: Message) -> Message:
    message: Message = {}
    switches = set()
    for name, value in given.items():
        key = key_of(name)
        if key in _NOT_HONOURED and not is_empty(value):
            raise BadSample(f"it has {quoted(key)}, which cannot be honoured. Remove the key")
        if key in _SWITCHES and value is not None:
            if truth_of(value) is None:
                raise BadSample(f"its {quoted(key)} is {quoted(str(value))}, and must be 0 or 1")
            switches.add(truth_of(value) == _SWITCHES[key])
        elif value is not None and message.setdefault(_NAMES.get(key, name), value) != value:
            raise BadSample(f"it has two values for its {quoted(_NAMES[key])}")

    named = text_in(message, "role").strip().lower()
    message["role"] = role = _OTHER_ROLES.get(named, named)
    if role not in _ROLES:
        raise BadSample(f"its role is {quoted(role)}, and must be one of {listed(_ROLES)}")
    if len(switches) > 1 or (True in switches and role != "assistant"):
        raise BadSample("it asks for a loss that it cannot have: only the assistant's answers are scored, or not")
    if named == "function_call":
        message["tool_calls"] = message.pop("content", None)
    elif "function_call" in message and not message.get("tool_calls"):  # OpenAI's earlier form
        message["tool_calls"] = [{"type": "function", "function": message.pop("function_call")}]
    if calls := _tool_calls(message.pop("tool_calls", None)):
        message["tool_calls"] = calls
    message["content"] = _content(message)
    return message | {SCORED: 0} if False in switches and role == "assistant" else message


def _tool_calls(value: Any) -> list[dict[str, Any]]:
    calls = [] if is_empty(value) else decoded(value)
    calls = [calls] if isinstance(calls, dict) else calls
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadSample('its tool calls must be a list, as in [{"type": "function", "function": {"name": ...}}]')
    return [
        call if isinstance(call.get("function"), dict) else {"type": "function", "function": call} for call in calls
    ]


def _content(message: Message) -> Any:
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if others := sorted({str(part["type"]) for part in content} - {"text"}):
            raise BadSample(f"its content has a part of the type {listed(others)}, and only text is read")
        content = "".join(text_in(part, "text") for part in content)
    elif message["role"] == "tool" and not isinstance(content, str | None):
        return content  # templates write a result of any type as JSON
    if "tool_calls" in message and content is None:
        return ""
    if (message["role"] != "assistant" or "tool_calls" in message) and isinstance(content, str) and not content.strip():
        return content
    return text_in(message | ({} if content is None else {"content": content}), "content")
