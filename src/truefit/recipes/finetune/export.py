"""Writing the trained model and its adapter into the run's folder, each as a whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from truefit import adapters
from truefit.adapters.folder import CONFIG
from truefit.adapters.inventory import has_adapters
from truefit.adapters.operations import merge_in_place
from truefit.checkpoint.files import rename
from truefit.core.errors import CheckpointError, ConfigError
from truefit.recipes.finetune.backbone import HeadedBackbone
from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.settings import Settings
from truefit.recipes.finetune.wording import cause_of, say, shown

MODEL, ADAPTER = "model", "adapter"
_GENERATION = "generation_config.json"

_CHECKED_AT_ONCE = 2**21


def export(job: Job, settings: Settings, *, offloaded: bool) -> bool:
    """The model's LoRA is merged for good. One that was `offloaded` is as large as it came, by default.

    True says that the model has been rounded to 16 bits.
    """
    out = settings.out
    headed = job.model if isinstance(job.model, HeadedBackbone) else None
    model = headed.backbone if headed else job.model

    def save_the_rest(folder: Path) -> None:
        job.preprocessor.save_pretrained(folder)
        if headed:
            headed.save_head(folder)

    if has_adapters(model):
        with _replacing(out / ADAPTER) as draft:
            adapters.save(model, draft)
            if job.classes is None:  # PEFT can then find and load the base by itself
                config = json.loads((draft / CONFIG).read_bytes()) | {"task_type": "CAUSAL_LM"}
                (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
            if job.speaker:
                model.generation_config.to_json_file(draft / _GENERATION)
            save_the_rest(draft)
        if settings.adapter_only:
            return False
        merge_in_place(model)
    if settings.export_dtype:
        _convert(job.model, getattr(torch, settings.export_dtype))
    elif offloaded and job.stored_dtype in (torch.bfloat16, torch.float16):
        name = str(job.stored_dtype).removeprefix("torch.")
        say(f"The budget cannot hold the model, so it is written in {name}, as it came. --export-dtype changes that.")
        _convert(job.model, job.stored_dtype)
    with _replacing(out / MODEL) as draft:
        _save(model, draft)
        save_the_rest(draft)
    return model.dtype.itemsize == 2


def _convert(model: torch.nn.Module, dtype: torch.dtype) -> None:
    model.to(dtype)
    for name, weight in model.named_parameters() if dtype == torch.float16 else ():
        if any(part.isinf().any() for part in weight.detach().flatten().split(_CHECKED_AT_ONCE)):
            raise ConfigError(
                f"{name} has values too large for float16. The training is saved. Run the same command with "
                "--export-dtype bfloat16."
            )


def _save(model: Any, folder: Path) -> None:
    """transformers refuses to save settings that it has loaded, such as `temperature` without `do_sample`."""
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    own = model.generation_config
    model.generation_config = type(own)()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    own.to_json_file(folder / _GENERATION)


@contextmanager
def _replacing(folder: Path) -> Iterator[Path]:
    """A full disk leaves the earlier folder as it was, and a kill leaves no half of one."""
    draft, old = folder.with_name(f".{folder.name}-draft"), folder.with_name(f".{folder.name}-old")
    try:
        for leftover in (draft, old):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        yield draft
        if folder.exists():
            rename(folder, old)
        rename(draft, folder)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(
            f"Cannot write {shown(folder)}: {cause_of(error)}. The training is saved. Put that right, and run the same "
            "command again."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
