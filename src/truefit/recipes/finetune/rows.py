"""What a row means: its layout, told by its keys, and its value in the one form that its kind has.

A key that would change the meaning is honoured or refused. `Reading.unused` names the rest.
"""

import re
from collections.abc import Collection, Iterable
from enum import Enum
from os.path import commonprefix
from typing import Any, NamedTuple

from truefit.recipes.finetune.messages import Message, as_context, decoded, is_scored, messages_in
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.record import REVISION
from truefit.recipes.finetune.tables import is_empty, key_of, label_in, text_in, truth_of
from truefit.recipes.finetune.wording import listed, nearest, quoted

Chat = dict[str, Any]  # "messages", and any "options" for the template

CHAT_KEYS = ("messages", "conversations", "conversation")
_VERDICTS = ("label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight")
_ONLY_FOR_CHATS = ("system", "system_prompt", "history", "tools", "functions", "chat_template_kwargs")
_MASKS = ("loss_mask", "completion_mask", "assistant_masks")
_NOT_HONOURED = (
    *(*_MASKS, "labels", "margin", "rejected_response"),
    *("image", "images", "audio", "audios", "video", "videos"),
)
_LIST_OF_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')


class Kind(Enum):
    PROSE = "running text"
    TEXTS = "rows of text"
    PROMPTS = "prompts and completions"
    CHATS = "messages"
    PAIRS = "chosen and rejected texts"
    CHAT_PAIRS = "chosen and rejected messages"
    LABELLED = "texts with labels"


PAIRED, TEMPLATED = (Kind.PAIRS, Kind.CHAT_PAIRS), (Kind.CHATS, Kind.CHAT_PAIRS)


class Reading(NamedTuple):
    """`value` is a text, [prompt, completion] or a Chat. That of a pair is a list of two: chosen, then rejected."""

    kind: Kind
    value: Any
    label: str | None
    unused: list[str]


class _Row(dict[str, Any]):
    """It notes which keys are read."""

    def __init__(self, row: dict[str, Any]) -> None:
        super().__init__(row)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def has(self, key: str) -> bool:
        return not is_empty(self.get(key))

    def first(self, keys: Iterable[str]) -> str | None:
        return next((key for key in keys if self.has(key)), None)

    def unused(self) -> list[str]:
        return [key for key in self if key not in self.read and self.has(key)]


class RowReader:
    def __init__(
        self, text_column: str | None = None, label_column: str | None = None, revision: int = REVISION
    ) -> None:
        """Under the first `revision`, pairs and Alpaca's keys were extra columns beside those that it knew."""
        self.text, self.label = key_of(text_column or "text"), key_of(label_column or "label")
        self._text_named, self._label_named, self._revision = bool(text_column), bool(label_column), revision

    def suits(self, keys: Collection[str]) -> bool:
        """Whether a table's header has the two columns of some layout."""
        layouts = [(self.text, self.label), ("prompt", "completion"), ("instruction", "output"), ("chosen", "rejected")]
        return any({*layout} <= {*keys} for layout in layouts)

    def read(self, given: dict[str, Any]) -> Reading:
        row = _Row(given)
        if self._label_named or self._text_named or not (found := self._answered(row)):
            return self._text_of(row)
        _refuse_what_is_left(row)
        return Reading(*found, None, row.unused())

    def _answered(self, row: _Row) -> tuple[Kind, Any] | None:
        completed, is_labelled = "prompt" in row and "completion" in row, self.label in row
        if self.text in row and (is_labelled or self._revision == 1) and not (completed or "messages" in row):
            return None
        is_pair = "chosen" in row and "rejected" in row and row.first(("chosen", "rejected"))
        if is_pair and not (self._revision == 1 and (completed or "messages" in row)):
            return _pair(row)
        chat = row.first(key for key in CHAT_KEYS if key == "messages" or _are_messages(row.get(key)))
        if chat or ("messages" in row and not (completed or self.text in row)):
            if completed or not row.has("completion"):
                return Kind.CHATS, _chat(row, messages_in(row, chat or "messages"))
            return Kind.CHATS, _chat(row, _joined(_prompt(row), _turns(row, "completion", "assistant")))
        if completed and not (_are_messages(row["prompt"]) or _are_messages(row["completion"])):
            return Kind.PROMPTS, ["" if row["prompt"] == "" else text_in(row, "prompt"), text_in(row, "completion")]
        if completed or ("instruction" in row and "output" in row):
            answer = _turns(row, "completion" if completed else "output", "assistant")
            return Kind.CHATS, _chat(row, _joined(_turns(row, "prompt", "user") if completed else _asked(row), answer))
        return None

    def _text_of(self, row: _Row) -> Reading:
        if self._label_named or self.label in row:
            label = label_in(row, self.label)
            return Reading(Kind.LABELLED, text_in(row, self.text).strip(), label, row.unused())
        if self.text not in row:
            raise BadSample(
                f"it has {listed(row) or 'no keys'}, and needs {quoted(self.text)}, 'messages' or 'conversations', or "
                "'prompt' and 'completion', 'instruction' and 'output', or 'chosen' and 'rejected'. --text-column and "
                "--label-column name other keys"
            )
        text = text_in(row, self.text)
        if not self._text_named:
            if near := nearest(self.label, row):
                raise BadSample(
                    f"it has {quoted(near)} and no 'label'. Correct the key, or name it with --label-column"
                )
            _refuse_weights(row)
            if self._revision > 1:
                _refuse_verdicts(row)
                _refuse_unused(row, _MASKS)
        return Reading(Kind.TEXTS, text, None, row.unused())


def _are_messages(value: Any) -> bool:
    return isinstance(value, list | dict) or (isinstance(value, str) and bool(_LIST_OF_MESSAGES.match(value)))


def _turns(row: _Row, key: str, role: str) -> list[Message]:
    return messages_in(row, key) if _are_messages(row.get(key)) else [{"role": role, "content": text_in(row, key)}]


def _asked(row: _Row) -> list[Message]:
    """Alpaca's instruction and input, as one message."""
    parts = [text_in(row, key) for key in ("instruction", "input") if row.has(key)] or [text_in(row, "instruction")]
    return [{"role": "user", "content": "\n\n".join(parts)}]


def _prompt(row: _Row) -> list[Message]:
    """What comes before an answer that stands apart, if anything does."""
    if row.has("prompt"):
        return _turns(row, "prompt", "user")
    if key := row.first(CHAT_KEYS):
        return messages_in(row, key)
    return _asked(row) if row.has("instruction") else []


def _joined(prompt: list[Message], answer: list[Message]) -> list[Message]:
    return [*as_context(prompt), *answer]


def _pair(row: _Row) -> tuple[Kind, list[Any]]:
    keys = ("chosen", "rejected")
    if not any(_are_messages(row.get(key)) for key in ("prompt", *keys)) and (
        "prompt" in row or not row.first((*CHAT_KEYS, "instruction"))
    ):
        return Kind.PAIRS, _pair_of_texts(row, [text_in(row, key) for key in keys])
    answers = [_turns(row, key, "assistant") for key in keys]
    if all(answers) and all(answer[0]["role"] == "assistant" for answer in answers):
        prompt = _prompt(row)
    else:  # each is a whole chat, and the prompt is what they share
        shared = min(len(commonprefix([list(map(repr, answer)) for answer in answers])), *(len(a) - 1 for a in answers))  # noqa: RUF071
        prompt, answers = answers[0][:shared], [answer[shared:] for answer in answers]
        if not all(answers) or any(answer[0]["role"] != "assistant" for answer in answers):
            raise BadSample("its 'chosen' and 'rejected' must be two answers to the same messages")
        if _are_messages(row.get("prompt")) and (given := _prompt(row)) and not all(m in prompt for m in given):
            prompt = [*given, *prompt]  # as TRL does, such as a system message
    if not prompt:
        raise BadSample(f"it has no 'prompt', only {listed(row)}")
    return Kind.CHAT_PAIRS, [_chat(row, _joined(prompt, answer)) for answer in answers]


def _pair_of_texts(row: _Row, answers: list[str]) -> list[list[str]]:
    if "prompt" in row:
        return [[text_in(row, "prompt"), answer] for answer in answers]
    prompt = commonprefix(answers).removesuffix(" ")  # noqa: RUF071 - these are no paths
    if not prompt or any(isinstance(row.get(key), str) for key in row.unused()):  # one of those may be the prompt
        raise BadSample(f"it has no 'prompt', only {listed(row)}. Give the prompt that key")
    return [[prompt, answer.removeprefix(prompt)] for answer in answers]


def _chat(row: _Row, messages: list[Message]) -> Chat:
    if not any(map(is_scored, messages)):
        has_answer = any(message["role"] == "assistant" for message in messages)
        raise BadSample(f"it has no message from the assistant{' that is scored' * has_answer}, so nothing to learn")
    system = messages[:1] if messages[0]["role"] == "system" else []
    messages = [*_history(row), *messages[len(system) :]]
    if key := row.first(("system", "system_prompt")):
        if system and system[0]["content"] != row[key]:
            raise BadSample(f"it has a {quoted(key)}, and another system message. Keep one")
        system = system or [{"role": "system", "content": text_in(row, key)}]
    options = decoded(row["chat_template_kwargs"]) if row.has("chat_template_kwargs") else {}
    if not isinstance(options, dict):
        raise BadSample("its 'chat_template_kwargs' must be an object")
    if (key := row.first(("tools", "functions"))) and (tools := decoded(row[key])):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise BadSample(f"its {quoted(key)} must be a list of JSON schemas")
        options = options | {"tools": tools}
    if isinstance(found := row.get("documents"), list) and found and all(isinstance(each, dict) for each in found):
        options = options | {"documents": row["documents"]}
    return {"messages": [*system, *messages], "options": options}


def _history(row: _Row) -> list[Message]:
    """Alpaca's earlier turns, as pairs of question and answer."""
    pairs = decoded(row["history"]) if row.has("history") else []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadSample('its \'history\' must be a list of pairs, as in [["question", "answer"], ...]')
    turns = [{"role": r, "content": c} for pair in pairs for r, c in zip(("user", "assistant"), pair, strict=True)]
    messages = messages_in({"history": turns}, "history")
    return as_context(messages) if row.has("chosen") else messages


def _refuse_weights(row: _Row) -> None:
    for key in _WEIGHTS:
        if row.has(key) and not truth_of(row[key]):
            raise BadSample(f"its {quoted(key)} is not 1, and rows cannot be weighted. Remove the row or the key")


def _refuse_verdicts(row: _Row) -> None:
    for key in _VERDICTS:
        if row.has(key) and not truth_of(row[key]):
            raise BadSample(
                f"its {quoted(key)} is not true, so it may be a bad example, which would be learned as a good one. "
                "Remove such rows, or pair them with good ones as 'chosen' and 'rejected'. If the key means something "
                "else, rename it"
            )


def _refuse_unused(row: _Row, keys: Collection[str]) -> None:
    if key := next((key for key in row.unused() if key in keys), None):
        raise BadSample(f"it has {quoted(key)}, which cannot be honoured. Remove the key")


def _refuse_what_is_left(row: _Row) -> None:
    _refuse_weights(row)
    _refuse_verdicts(row)
    _refuse_unused(row, _NOT_HONOURED)
    for key in row.unused():
        if key in _ONLY_FOR_CHATS:
            raise BadSample(
                f"it has {quoted(key)}, which needs a chat template. Write the prompt as a list of messages"
            )
