"""The commands. Each imports what it needs when it runs, so that `--help` answers without torch."""

import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer

from truefit.cli import doctor, finetune
from truefit.cli.finetune import Memory
from truefit.cli.generate import generate
from truefit.cli.inputs import load_task, read_plan
from truefit.core.arguments import parse_memory
from truefit.core.errors import ConfigError, DataError, TruefitError

app = typer.Typer(
    help="Train the model you have on the hardware you have, and prove that it is the same training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(finetune.app, name="finetune")
app.command()(generate)

Target = Annotated[
    str,
    typer.Argument(
        metavar="FILE.py:NAME",
        help="A Task, a Lightning-style module, a (module, datamodule) pair, or a function that returns one.",
    ),
]
PlanText = Annotated[
    str | None, typer.Option("--plan", metavar="JSON|FILE", help="Such as '{\"micro_batch\": 8}'. Default: found.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
Devices = Annotated[int, typer.Option(min=1, help="How many devices to use.")]
OffloadDir = Annotated[Path | None, typer.Option(help="Where to offload. Default: the run's folder, or the cache.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]


@app.command()
def demo() -> None:
    """Train a small ViT on bundled digits, in a budget that a plain loop exceeds."""
    from truefit.recipes.demo import run_demo

    raise typer.Exit(0 if run_demo() else 1)


@app.command("doctor", help=doctor.SUMMARY)
def listed_doctor() -> None:
    """For the list of commands. `main` starts it before typer reads any option."""
    raise typer.Exit(doctor.run([]))


@app.command()
def fit(
    target: Target,
    memory: Memory = None,
    epochs: Annotated[int | None, typer.Option(min=0, help="Stop after so many epochs. Default: 1.")] = None,
    steps: Annotated[int | None, typer.Option(min=0, help="Stop after so many updates.")] = None,
    run_dir: Annotated[Path | None, typer.Option(help="Save checkpoints here, and resume from them.")] = None,
    checkpoint_every: Annotated[int | None, typer.Option(min=1, help="Updates. Default: ten minutes.")] = None,
    plan: PlanText = None,
    offload_dir: OffloadDir = None,
    device: Device = "auto",
    devices: Devices = 1,
) -> None:
    """Train a Task."""
    budget, given = parse_memory(memory), read_plan(plan)
    task = load_task(target)
    from truefit.training.progress import format_metrics
    from truefit.training.trainer import Trainer

    trainer = Trainer(
        max_epochs=epochs,
        max_steps=steps,
        memory=budget,
        device=device,
        devices=devices,
        run_dir=run_dir,
        checkpoint_every=checkpoint_every,
        offload_dir=offload_dir,
    )
    run = trainer.fit(task, given)
    print(f"steps {run.steps}" + (f"  loss {run.losses[-1]:.4g}" if run.losses else ""))
    if run.metrics:
        print(f"validation  {format_metrics(run.metrics)}")


@app.command("plan")
def show_plan(
    target: Target,
    memory: Memory = None,
    steps: Annotated[int | None, typer.Option(min=1, help="The updates to plan for. Default: an epoch.")] = None,
    precision: Annotated[str | None, typer.Option(help="bf16 or fp16.")] = None,
    device: Device = "auto",
    devices: Devices = 1,
    as_json: Json = False,
) -> None:
    """Show the fastest plan in the budget, what takes the memory, and the plans considered."""
    budget = parse_memory(memory)
    with redirect_stdout(sys.stderr):
        task = load_task(target)
        from truefit.planner.search import explain_plan

        choice = explain_plan(task, budget, devices=devices, steps=steps, precision=precision, device=device)
    _show(choice, as_json)


@app.command()
def verify(
    target: Target,
    plan: PlanText = None,
    memory: Memory = None,
    steps: Annotated[int, typer.Option(min=1, help="The updates to compare.")] = 3,
    offload_dir: OffloadDir = None,
    device: Device = "auto",
    devices: Devices = 1,
    as_json: Json = False,
) -> None:
    """Compare a plan's updates with those of plain PyTorch. Exits with 1 if they differ."""
    budget, given = parse_memory(memory), read_plan(plan)
    with redirect_stdout(sys.stderr):
        task = load_task(target)
        from truefit.parity.verification import verify
        from truefit.planner.search import find_plan

        chosen = given or find_plan(task, budget, devices=devices, device=device)
        report = verify(task, chosen, steps=steps, memory=budget, device=device, offload_dir=offload_dir)
    _show(report, as_json)
    raise typer.Exit(0 if report.ok else 1)


@app.command("lr-find")
def lr_find(
    target: Target,
    min_lr: Annotated[float, typer.Option(help="The first rate.")] = 1e-8,
    max_lr: Annotated[float, typer.Option(help="The last rate.")] = 1.0,
    steps: Annotated[int, typer.Option(min=1, help="The updates in the sweep.")] = 100,
    mode: Annotated[str, typer.Option(help="exponential or linear.")] = "exponential",
    out: Annotated[Path, typer.Option(metavar="FILE.svg", help="Where the curve goes.")] = Path("lr-find.svg"),
    memory: Memory = None,
    plan: PlanText = None,
    device: Device = "auto",
    as_json: Json = False,
) -> None:
    """Suggest a learning rate, and draw the loss against the rate. Exits with 1 if there is no suggestion."""
    budget, given = parse_memory(memory), read_plan(plan)
    if out.suffix.lower() != ".svg" or out.is_dir() or not out.parent.is_dir():
        raise ConfigError(f"--out must name an .svg file in a folder that exists, not {out}.")
    with redirect_stdout(sys.stderr):
        task = load_task(target)
        from truefit.training.trainer import Trainer
        from truefit.training.tuning.rate_plot import draw

        curve = Trainer(memory=budget, device=device).tuner.lr_find(task, min_lr, max_lr, steps, mode, plan=given)
    _show(curve, as_json)
    try:
        out.write_text(draw(curve), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Choose another file with --out.") from None
    print(f"The curve is in {out}.", file=sys.stderr)
    raise typer.Exit(1 if curve.suggestion() is None else 0)


@app.command()
def report(run_dir: Annotated[Path, typer.Argument(help="The folder of a live, killed or finished run.")]) -> None:
    """Write RUN_DIR/report.html: curves, memory, the plan, checks and restarts, in one file."""
    from truefit.training.run_report.page import write_report

    print(write_report(run_dir.expanduser()))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # on Windows, a pipe or a file has a legacy code page
    try:
        if sys.argv[1:2] == ["doctor"]:
            sys.exit(doctor.run(sys.argv[2:]))
        app(prog_name="truefit")
    except TruefitError as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError | DataError) else 1)


def _show(result: Any, as_json: bool) -> None:
    """Results may be piped on, so the commands send what the user's code prints to stderr."""
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
