"""The two commands. Each reads the data first, so that a fault in it is told before torch has been imported."""

from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from truefit.core.errors import ConfigError
from truefit.recipes.finetune.folders import require_existing
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.record import require_own_folder
from truefit.recipes.finetune.settings import ImageSettings, Settings, TextSettings, read_settings
from truefit.recipes.finetune.text_data import Kind, TextData
from truefit.recipes.finetune.wording import say


def finetune_image(flags: Mapping[str, Any], config: Path | None) -> None:
    _require_extra(transformers="transformers", pillow="PIL")
    from truefit.recipes.finetune.picture_data import PictureData

    settings = read_settings(ImageSettings, flags, config)
    with _read_context(settings) as context:
        data = PictureData(settings, context)
        from truefit.recipes.finetune.image_job import image_job
        from truefit.recipes.finetune.running import run

        run(partial(image_job, settings, data), settings, context)


def finetune_text(flags: Mapping[str, Any], config: Path | None) -> None:
    _require_extra(transformers="transformers")
    settings = read_settings(TextSettings, flags, config)
    with _read_context(settings) as context:
        data = TextData(settings, context)
        say(f"Training a {'classifier' if data.kind is Kind.LABELLED else 'language model'} on {data.kind.value}.")
        from truefit.recipes.finetune.running import run
        from truefit.recipes.finetune.text_job import text_job

        run(partial(text_job, settings, data, context), settings, context)


def _require_extra(**modules: str) -> None:
    if missing := [package for package, module in modules.items() if find_spec(module) is None]:
        raise ConfigError(f'truefit finetune needs {" and ".join(missing)}. Run: pip install "truefit[hf]"')


def _read_context(settings: Settings) -> ReadContext:
    require_existing("--data", settings.data)
    if settings.val_data is not None:
        require_existing("--val-data", settings.val_data)
    require_own_folder(settings)
    return ReadContext(settings.out, skip_bad=settings.skip_bad)
