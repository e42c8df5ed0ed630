"""A chat as the text that its template makes of it, and where the answers stand in that text."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from os.path import commonprefix
from typing import Any

from truefit.recipes.finetune.messages import SCORED, Message, decoded
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.wording import cause_of, quoted, say

_MARKER = "\ue000answer\ue001"
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_ENDING = 16  # characters by which the end of a turn is found again
_MUST_BE_SHOWN = ("tools", "tool_calls")
_NEVER_NEEDED = ("role", "content", SCORED, "tool_call_id")
_WAY_OUT = "Choose a model that has been made for tools, or set chat_template in the file of --config"


class Template:
    """A tokenizer's chat template, with the options of one row, such as its tools."""

    def __init__(self, tokenizer: Any, options: dict[str, Any], began: datetime | None = None) -> None:
        """A template that writes the date is given the one on which the run `began`, so that it can resume."""
        self._tokenizer, self._options, self._began = tokenizer, options, began or datetime.now()

    def rendered(self, messages: list[Message], *, asking: bool = False) -> str:
        shown = [{key: value for key, value in message.items() if key != SCORED} for message in messages]
        try:
            return self._tokenizer.apply_chat_template(
                shown, tokenize=False, add_generation_prompt=asking, **self._dated() | self._options
            )
        except Exception as error:  # a template raises what it likes, as for roles that do not alternate
            raise BadSample(f"the chat template refuses it: {cause_of(error)}") from None

    def _dated(self) -> dict[str, str]:
        source = self._tokenizer.get_chat_template(None, self._options.get("tools"))
        dated, count = _NOW.subn(lambda call: json.dumps(self._began.strftime(call[2])), source)
        return {"chat_template": dated} if count else {}

    def asked(self, messages: list[Message]) -> str:
        """Up to where the answer starts. Some templates have no prompt for generating, and show it only in a turn."""
        if (text := self.rendered(messages, asking=True)) != self.rendered(messages):
            return text
        return self.rendered([*messages, {"role": "assistant", "content": _MARKER}]).partition(_MARKER)[0].rstrip(" ")

    def accepted(self, messages: list[Message]) -> tuple[list[Message], str]:
        """The messages and their text. OpenAI writes a call's arguments as text, which some templates cannot take."""
        try:
            return messages, self.rendered(messages)
        except BadSample:
            if (others := [_with_arguments_decoded(message) for message in messages]) == messages:
                raise
        return others, self.rendered(others)

    def answer_in(self, text: str, messages: list[Message], number: int, *, from_prompt: bool) -> tuple[int, int]:
        """Where an answer stands, with what ends its turn. Few templates mark that themselves.

        With `from_prompt`, it starts where the model takes over when it is asked, so before an empty <think>.
        """
        earlier, message = messages[:number], messages[number]
        start = stop = None
        if earlier and from_prompt:
            asked = self.rendered(earlier, asking=True)
            start = len(asked) if text.startswith(asked) and asked != self.rendered(earlier) else None
        with_calls = self.rendered([*earlier, message]) if "tool_calls" in message else None
        if with_calls and text.startswith(with_calls):
            stop = len(with_calls)
        if start is None or stop is None:
            # A template may write a turn otherwise once more follow. The place of a marker shows in any case.
            marked = [*earlier, {"role": "assistant", "content": _MARKER}, *messages[number + 1 :]]
            before, found, after = self.rendered(marked).partition(_MARKER)
            if not found:
                raise BadSample(f"the chat template leaves message {number + 1} out")
            start = _alike(before, text) if start is None else start
            if stop is None:
                stop = len(text) - _alike(after[::-1], text[::-1])
                stop += _alike(self.rendered(marked[: number + 1]).partition(_MARKER)[2], text[stop:])
                # The results of calls may be written into the same turn.
                if with_calls and (end := text.rfind(with_calls[-_ENDING:], start, stop)) >= 0:
                    stop = end + _ENDING
        return start, stop

    def end_of_turn(self) -> str:
        chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": _MARKER}]
        try:
            return self.rendered(chat).partition(_MARKER)[2]
        except BadSample:
            return ""

    def left_out(self, text: str, messages: list[Message], settled: set[str]) -> Iterator[str]:
        """The keys, but for the `settled` ones, without which the text is the same. The others join those."""
        keys = {key for message in messages for key in message if key not in _NEVER_NEEDED} | {*self._options}
        for key in sorted(keys - settled):
            template = Template(
                self._tokenizer, {name: v for name, v in self._options.items() if name != key}, self._began
            )
            try:
                is_shown = template.rendered([{k: v for k, v in m.items() if k != key} for m in messages]) != text
            except BadSample:
                is_shown = True
            if is_shown:
                settled.add(key)
            else:
                yield key


class Audit:
    """Refuses a chat that its template would change the meaning of, and says once what else it passes over."""

    def __init__(self, *, reads_content: bool = True) -> None:
        self._settled, self._reads_content = set[str](), reads_content

    def check(self, template: Template, text: str, messages: list[Message]) -> None:
        for key in list(template.left_out(text, messages, self._settled)):
            if key in _MUST_BE_SHOWN:
                raise BadSample(f"the chat template leaves its {quoted(key)} out. {_WAY_OUT}")
            self._say_once(key, f"The chat template makes no use of {quoted(key)}, at least in some rows.")
        if "tool" not in self._settled and any(message["role"] == "tool" for message in messages):
            marked = [message | {"content": _MARKER} if message["role"] == "tool" else message for message in messages]
            if template.rendered(marked) == text:
                raise BadSample(f"the chat template leaves the tools' results out. {_WAY_OUT}")
            self._settled.add("tool")
        for number in range(len(messages)) if self._reads_content else ():
            self._check_message(template, text, messages, number)
        for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
            arguments = call.get("arguments")
            if isinstance(arguments, str) and '"' in arguments and json.dumps(arguments, ensure_ascii=False) in text:
                self._say_once(
                    "arguments as text",
                    "The arguments of tool calls are text, which the chat template puts in quotes once more. The "
                    "model will learn that. Write them as objects instead.",
                )

    def _check_message(self, template: Template, text: str, messages: list[Message], number: int) -> None:
        def is_same_with(**change: Any) -> bool:
            try:
                return template.rendered([*messages[:number], message | change, *messages[number + 1 :]]) == text
            except BadSample:
                return False

        message = messages[number]
        content, calls = message["content"], message.get("tool_calls", ())
        content = content.strip() if isinstance(content, str) else ""
        kind = f"{message['role']} {number > 0} {min(len(calls), 2)} {bool(content)}"
        if kind in self._settled and content in text:
            return
        if content and is_same_with(content=_MARKER):
            what = f"the text of message {number + 1}, from {quoted(message['role'])},"
            raise BadSample(f"the chat template leaves {what} out. Change that message, or the chat_template")
        if calls[1:] and is_same_with(tool_calls=calls[:-1]):
            raise BadSample(f"the chat template leaves a call of message {number + 1} out. {_WAY_OUT}")
        self._settled.add(kind)
        if message["role"] != "tool" and any(word not in text for word in re.findall(r"\w+", content, re.ASCII)):
            self._say_once("parts", "The chat template leaves a part of some messages out, such as their <think>.")

    def _say_once(self, about: str, notice: str) -> None:
        if about not in self._settled:
            self._settled.add(about)
            say(notice)


def stop_token(tokenizer: Any, end_of_turn: str) -> int | None:
    """The token that `end_of_turn` starts with, unless that may also stand in an answer."""
    ids = tokenizer(end_of_turn, add_special_tokens=False)["input_ids"]
    first = next((token for token in ids if tokenizer.decode([token]).strip()), None)
    if first is None or first == tokenizer.unk_token_id != tokenizer.eos_token_id:
        return None
    is_mark = first in tokenizer.added_tokens_decoder or re.fullmatch(r"<\S+>", tokenizer.decode([first]).strip())
    return first if is_mark else None


def _with_arguments_decoded(message: Message) -> Message:
    def call_of(call: dict[str, Any]) -> dict[str, Any]:
        if "arguments" not in (function := call["function"]):
            return call
        return call | {"function": function | {"arguments": decoded(function["arguments"])}}

    return message | {"tool_calls": list(map(call_of, message["tool_calls"]))} if "tool_calls" in message else message


def _alike(first: str, second: str) -> int:
    """How many characters they have in common at the start."""
    return len(commonprefix([first, second]))  # noqa: RUF071 - these are no paths
