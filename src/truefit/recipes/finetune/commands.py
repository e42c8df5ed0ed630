"""What the commands and `truefit.finetune` do. The data is read first, so that a fault is told before torch loads."""

import os
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from truefit.core.errors import ConfigError
from truefit.recipes.finetune.folders import require_existing
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.record import RECORD, Finetuned, read_record, require_own_folder
from truefit.recipes.finetune.rows import PAIRED, Kind
from truefit.recipes.finetune.settings import GenerateSettings, ImageSettings, Settings, TextSettings, read_settings
from truefit.recipes.finetune.text_data import TextData
from truefit.recipes.finetune.text_files import not_text
from truefit.recipes.finetune.wording import say, shown

if TYPE_CHECKING:
    from truefit.recipes.finetune.job import Job


def finetune(
    model: str | os.PathLike[str] | None = None,
    data: Any = None,
    out: str | os.PathLike[str] | None = None,
    *,
    kind: Literal["text", "image"] = "text",
    config: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> Finetuned:
    """`truefit finetune`, with its flags and the keys of its config file as arguments.

        done = truefit.finetune("HuggingFaceTB/SmolLM2-135M-Instruct", "chats.jsonl", "runs/a", lora=8, memory="1GB")

    For text, `data` and `val_data` may also be a `datasets.Dataset`, a `DatasetDict`, a stream or a list of rows.
    """
    if kind not in ("text", "image"):
        raise ConfigError(f'kind must be "text" or "image", not {kind!r}.')
    if not isinstance(model, str | os.PathLike | None):
        raise ConfigError(
            f"model must be a name or a folder, not {type(model).__name__}. Save it with save_pretrained."
        )
    flags = settings | {"model": model and os.fspath(model), "data": data, "out": out}
    return (finetune_text if kind == "text" else finetune_image)(flags, Path(config) if config else None)


def finetune_image(flags: Mapping[str, Any], config: Path | None) -> Finetuned:
    _require_extra(transformers="transformers", pillow="PIL")
    from truefit.recipes.finetune.picture_data import PictureData

    settings = read_settings(ImageSettings, flags, config)
    require_existing("--data", settings.data)
    if settings.val_data is not None:
        require_existing("--val-data", settings.val_data)
    with _read_context(settings) as context:
        data = PictureData(settings, context)
        from truefit.recipes.finetune.image_job import image_job

        return _carry_out(partial(image_job, settings, data), settings, context)


def finetune_text(flags: Mapping[str, Any], config: Path | None) -> Finetuned:
    _require_extra(transformers="transformers")
    given = {key: flags[key] for key in ("data", "val_data") if _is_in_memory(flags.get(key))}
    settings = read_settings(TextSettings, {**flags, **{key: f"<{key}>" for key in given}}, config)
    with _read_context(settings) as context:
        data = TextData(settings, context, given)
        if settings.beta is not None and data.kind not in PAIRED:
            raise ConfigError(f"beta is for rows with 'chosen' and 'rejected', and the data holds {data.kind.value}.")
        what = "classifier" if data.kind is Kind.LABELLED else "language model" + " by DPO" * (data.kind in PAIRED)
        say(f"Training a {what} on {data.kind.value}.")
        from truefit.recipes.finetune.text_job import text_job

        return _carry_out(partial(text_job, settings, data, context), settings, context)


def generate(folder: Path, prompt: str, flags: Mapping[str, Any]) -> None:
    _require_extra(transformers="transformers")
    settings, record = read_settings(GenerateSettings, flags, None), read_record(folder)
    if not record:
        raise ConfigError(f"{shown(folder)} has no {RECORD} that can be read. Name the --out of `truefit finetune`.")
    if record.get("classes"):
        raise ConfigError(f"{shown(folder)} holds a classifier, which writes no text.")
    if not (folder / ("adapter" if record.get("adapter_only") else "model")).is_dir():
        raise ConfigError(f"{shown(folder)} has no model yet. Run its `truefit finetune` command to the end.")
    if cause := not_text(prompt + (settings.system or "")):
        raise ConfigError(f"Cannot ask that: {cause}.")
    from truefit.recipes.finetune import generating

    generating.generate(folder, record, prompt, settings)


def _carry_out(prepare: "Callable[[], Job]", settings: Settings, context: ReadContext) -> Finetuned:
    from truefit.recipes.finetune.running import run

    return run(prepare, settings, context)


def _is_in_memory(data: Any) -> bool:
    return not isinstance(data, str | bytes | os.PathLike) and (
        hasattr(data, "__iter__") or hasattr(data, "__getitem__")
    )


def _require_extra(**modules: str) -> None:
    if missing := [package for package, module in modules.items() if find_spec(module) is None]:
        raise ConfigError(f'truefit finetune needs {" and ".join(missing)}. Run: pip install "truefit[hf]"')


def _read_context(settings: Settings) -> ReadContext:
    require_own_folder(settings)
    return ReadContext(settings.out, skip_bad=settings.skip_bad)
