"""Writing the trained model and its adapter into the run's folder, each as a whole."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from truefit import adapters
from truefit.adapters.folder import CONFIG
from truefit.adapters.inventory import has_adapters
from truefit.adapters.operations import merge_in_place
from truefit.core.errors import CheckpointError
from truefit.recipes.finetune.backbone import HeadedBackbone
from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.wording import cause_of, shown

MODEL, ADAPTER = "model", "adapter"


def export(job: Job, out: Path) -> None:
    """The model's LoRA is merged for good."""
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
                (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
            save_the_rest(draft)
        merge_in_place(model)
    with _replacing(out / MODEL) as draft:
        model.save_pretrained(draft)
        save_the_rest(draft)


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
            folder.rename(old)
        draft.rename(folder)
        shutil.rmtree(old, ignore_errors=True)
    except (OSError, SafetensorError, ValueError) as error:
        raise CheckpointError(
            f"Cannot write {shown(folder)}: {cause_of(error)}. The training is saved. Put that right, and run the same "
            "command again."
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)
