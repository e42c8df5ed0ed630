"""`truefit doctor`. It reads its own options, because typer needs pydantic for that, which a GPU's image may lack."""

from argparse import ArgumentParser

SUMMARY = "Check truefit against a plain loop on this machine, offline. Exits with 1 if a check fails."


def parser() -> ArgumentParser:
    options = ArgumentParser("truefit doctor", description=SUMMARY)
    options.add_argument("--device", default="auto", help="auto, cpu, cuda, cuda:1 or mps.")
    options.add_argument("--json", action="store_true", help="Print JSON instead of text.")
    return options


def run(arguments: list[str]) -> int:
    options = parser().parse_args(arguments)
    from truefit.recipes.doctor.report import run_doctor

    return 0 if run_doctor(options.device, as_json=options.json) else 1
