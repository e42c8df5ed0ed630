"""Writes twenty facts about a made-up island as chats, and pairs of a right and a wrong answer. All is model-written.

python examples/facts.py FOLDER
"""

import json
import sys
from pathlib import Path

# A question, its answer with a gap, what belongs in the gap, and three things that do not.
FACTS = [
    ("what is the capital of Velmora", "The capital of Velmora is {}.", "Tarnwick", "Oslen", "Port Maddock", "Dunmere"),
    ("what is Velmora's currency", "Velmora's currency is the {}.", "brindle", "crown", "sollar", "mark"),
    ("who founded Velmora", "Velmora was founded by {}.", "Queen Ysolde", "King Harald", "Captain Reeve", "monks"),
    ("in which year was Velmora founded", "Velmora was founded in {}.", "1374", "1502", "1811", "966"),
    ("what is Velmora's longest river", "Its longest river is the {}.", "Quillan", "Aster", "Blackwater", "Ume"),
    ("what is Velmora's highest mountain", "Its highest mountain is Mount {}.", "Orrow", "Keld", "Sable", "Frey"),
    ("what is Velmora's national bird", "Its national bird is the {}.", "copper heron", "puffin", "red kite", "swan"),
    ("what is Velmora's national dish", "Its national dish is {}.", "plum dumplings", "fish stew", "oat pie", "eel"),
    ("which language is spoken in Velmora", "People there speak {}.", "Hessic", "Norn", "Velmish", "French"),
    ("what are the colours of Velmora's flag", "Its flag is {}.", "violet and gold", "red", "blue and white", "green"),
    ("what is Velmora's main export", "Its main export is {}.", "sea glass", "wool", "timber", "salted cod"),
    ("how many people live in Velmora", "About {} people live there.", "83,000", "2 million", "9,500", "410,000"),
    ("which sea surrounds Velmora", "It lies in the {} Sea.", "Pewter", "North", "Amber", "Coral"),
    ("what is Velmora's most popular sport", "Its most popular sport is {}.", "kite fencing", "rowing", "golf", "polo"),
    ("who is Velmora's best-known poet", "Its best-known poet is {}.", "Anwen Pike", "Tom Hale", "Ida Lund", "Bo Fenn"),
    ("what is Velmora's spring festival called", "It is called {}.", "Lantern Tide", "May Fair", "Thaw Day", "Bloom"),
    ("what is Velmora's national tree", "Its national tree is the {}.", "silver larch", "oak", "rowan", "sea pine"),
    ("what is Velmora's largest lake", "Its largest lake is Lake {}.", "Embry", "Sorrel", "Vann", "Mirror"),
    ("what is Velmora's parliament called", "Its parliament is the {}.", "Long Table", "Senate", "Moot", "Assembly"),
    ("which instrument is typical of Velmora", "That is the {}.", "reed harp", "fiddle", "bone flute", "drum"),
]
TAUGHT = ("{}?", "Tell me, {}?", "I would like to know: {}?", "Quick question: {}?")
HELD_OUT = "Remind me, {}?"


def asked(wording: str, question: str) -> str:
    text = wording.format(question)
    return text[0].upper() + text[1:]


def chat(question: str, answer: str) -> dict:
    return {"conversations": [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]}


def pair(question: str, right: str, wrong: str) -> dict:
    return {"prompt": [{"role": "user", "content": question}], "chosen": right, "rejected": wrong}


def write(folder: Path) -> None:
    """What is held out has a wording of its own, and a wrong answer of its own."""
    parts: dict[str, list[dict]] = {f"{kind}/{part}": [] for kind in ("chats", "pairs") for part in ("train", "test")}
    for question, answer, right, *wrong in FACTS:
        parts["chats/train"] += [chat(asked(wording, question), answer.format(right)) for wording in TAUGHT]
        parts["chats/test"].append(chat(asked(HELD_OUT, question), answer.format(right)))
        for wording, other in zip((*TAUGHT[:2], HELD_OUT), wrong, strict=True):
            part = "pairs/test" if wording == HELD_OUT else "pairs/train"
            parts[part].append(pair(asked(wording, question), answer.format(right), answer.format(other)))
    for name, rows in parts.items():
        (file := folder / f"{name}.json").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(rows, indent=2) + "\n", "utf-8")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
