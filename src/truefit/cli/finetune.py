"""`truefit finetune`. A flag that is not given is None, so that the file of --config can set it."""

from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(
    help="From your files and a model's name to a fine-tuned model.", no_args_is_help=True, rich_markup_mode=None
)

Model = Annotated[str | None, typer.Option(metavar="NAME|FOLDER", help="A transformers model to start from.")]
Out = Annotated[str | None, typer.Option(metavar="FOLDER", help="The run's folder. Run again with it to resume.")]
ValData = Annotated[str | None, typer.Option(metavar="PATH", help="Validation data. Default: some is held out.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="The budget, such as 2GB. Default: what is free.")]
Epochs = Annotated[int | None, typer.Option(help="Stop after so many epochs. Default: one, or more on small data.")]
Steps = Annotated[int | None, typer.Option(help="Stop after so many updates.")]
BatchSize = Annotated[int | None, typer.Option(help="Samples in an update. Default: 16, or 8 for a language model.")]
Rate = Annotated[float | None, typer.Option(help="The highest learning rate. Default: 5e-5, or 5e-4 with LoRA.")]
Lora = Annotated[int | None, typer.Option(metavar="RANK", help="Train LoRA of this rank instead of all weights.")]
Config = Annotated[Path | None, typer.Option(metavar="FILE.yaml", help="These settings and more. Flags win.")]
LabelColumn = Annotated[str | None, typer.Option(metavar="NAME", help="The column with the class. Default: label.")]
Encoding = Annotated[str | None, typer.Option(metavar="NAME", help="Of text files, such as cp1252. Default: UTF-8.")]
SkipBad = Annotated[bool | None, typer.Option("--skip-bad", help="List bad samples and go on without them.")]
Trust = Annotated[bool | None, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:1 or mps.")]
OffloadDir = Annotated[str | None, typer.Option(metavar="FOLDER", help="For what the budget cannot hold.")]
Precision = Annotated[str | None, typer.Option(metavar="bf16|fp16", help="Mixed precision. Default: float32.")]
LoraDropout = Annotated[float | None, typer.Option(help="Dropout on LoRA's inputs. Default: 0.")]
Warmup = Annotated[float | None, typer.Option(help="Updates, or a share of the run. Default: 0.1, and 500 at most.")]
Schedule = Annotated[str | None, typer.Option(metavar="NAME", help="cosine, linear or constant. Default: cosine.")]
ValidateEvery = Annotated[int | None, typer.Option(help="Updates between validations. Default: an epoch.")]
Log = Annotated[str | None, typer.Option(metavar="NAMES", help="tensorboard, wandb, or both with a comma.")]
ExportDtype = Annotated[str | None, typer.Option(metavar="NAME", help="float32, bfloat16 or float16, for model/.")]
AdapterOnly = Annotated[bool | None, typer.Option("--adapter-only", help="Write LoRA alone, and no merged model.")]
DryRun = Annotated[bool | None, typer.Option("--dry-run", help="Show what a run would see and take. Write nothing.")]


@app.command()
def image(
    context: typer.Context,
    model: Model = None,
    data: Annotated[
        str | None, typer.Option(metavar="PATH", help="A folder with a folder for each class, or a CSV of path, label.")
    ] = None,
    out: Out = None,
    val_data: ValData = None,
    memory: Memory = None,
    epochs: Epochs = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    lr: Rate = None,
    warmup: Warmup = None,
    schedule: Schedule = None,
    lora: Lora = None,
    lora_dropout: LoraDropout = None,
    image_size: Annotated[int | None, typer.Option(help="Pixels a side. Default: the model's own.")] = None,
    path_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column with the file.")] = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = None,
    trust_remote_code: Trust = None,
    device: Device = None,
    precision: Precision = None,
    offload_dir: OffloadDir = None,
    validate_every: ValidateEvery = None,
    log: Log = None,
    export_dtype: ExportDtype = None,
    adapter_only: AdapterOnly = None,
    dry_run: DryRun = None,
    config: Config = None,
) -> None:
    """Train an image classifier."""
    from truefit.recipes.finetune.commands import finetune_image

    finetune_image(context.params | {"config": None}, config)


@app.command()
def text(
    context: typer.Context,
    model: Model = None,
    data: Annotated[
        str | None,
        typer.Option(
            metavar="PATH",
            help="A file, a folder or a name on the Hub, with text, chats, prompts and answers, or labelled texts.",
        ),
    ] = None,
    out: Out = None,
    val_data: ValData = None,
    memory: Memory = None,
    epochs: Epochs = None,
    steps: Steps = None,
    batch_size: BatchSize = None,
    lr: Rate = None,
    warmup: Warmup = None,
    schedule: Schedule = None,
    lora: Lora = None,
    lora_dropout: LoraDropout = None,
    beta: Annotated[float | None, typer.Option(help="How near DPO stays to the starting model. Default: 0.1.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Tokens. Default: 1024, or 256 for running text.")] = None,
    text_column: Annotated[str | None, typer.Option(metavar="NAME", help="The column with the text.")] = None,
    label_column: LabelColumn = None,
    encoding: Encoding = None,
    skip_bad: SkipBad = None,
    trust_remote_code: Trust = None,
    device: Device = None,
    precision: Precision = None,
    offload_dir: OffloadDir = None,
    validate_every: ValidateEvery = None,
    log: Log = None,
    export_dtype: ExportDtype = None,
    adapter_only: AdapterOnly = None,
    dry_run: DryRun = None,
    config: Config = None,
) -> None:
    """Train a language model, by DPO if the rows have chosen and rejected, or a classifier if they have labels."""
    from truefit.recipes.finetune.commands import finetune_text

    finetune_text(context.params | {"config": None}, config)
