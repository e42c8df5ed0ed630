"""`truefit generate`."""

from pathlib import Path
from typing import Annotated

import typer

from truefit.cli.finetune import Device, Memory, OffloadDir, Trust


def generate(
    context: typer.Context,
    run_dir: Annotated[Path, typer.Argument(help="The --out of `truefit finetune text`.")],
    prompt: Annotated[str, typer.Argument(help="What to ask.")],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    chat: Annotated[
        bool | None, typer.Option("--chat/--plain", help="Use the chat template or not. Default: as the run did.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The longest answer. Default: 256.")] = None,
    temperature: Annotated[float | None, typer.Option(help="Sample. Default: 0, the likeliest tokens.")] = None,
    memory: Memory = None,
    offload_dir: OffloadDir = None,
    device: Device = None,
    trust_remote_code: Trust = None,
) -> None:
    """Print a fine-tuned language model's answer as it comes."""
    from truefit.recipes.finetune import commands

    commands.generate(run_dir.expanduser(), prompt, context.params | {"run_dir": None, "prompt": None})
