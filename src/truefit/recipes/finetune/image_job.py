"""An image classifier, and its pictures as the model's own processor prepares them."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import default_collate
from transformers.models.auto.image_processing_auto import get_image_processor_config

from truefit.core.errors import ConfigError, DataError, TruefitError
from truefit.recipes.finetune.backbone import HeadedBackbone
from truefit.recipes.finetune.decode_reserve import DecodeReserve
from truefit.recipes.finetune.job import Job
from truefit.recipes.finetune.picture_data import PictureData
from truefit.recipes.finetune.pictures import varied
from truefit.recipes.finetune.pretrained import Pretrained
from truefit.recipes.finetune.read_context import BadSample
from truefit.recipes.finetune.samples import Part, divide
from truefit.recipes.finetune.settings import ImageSettings
from truefit.recipes.finetune.wording import cause_of, say, shown

_MOST_HELD_OUT = 1000
_USUAL_SIZE = 224
_SIDES = ("height", "width", "shortest_edge", "longest_edge", "max_height", "max_width")


def image_job(settings: ImageSettings, data: PictureData) -> Job:
    samples, source = data.samples, Pretrained(settings.model, settings, zeros=settings.dry_run)
    indices = divide(len(samples), samples.validation_from, samples.labels, settings, _MOST_HELD_OUT)
    auto = _auto_class(source)
    with _as_misfit(source, settings):
        inputs = _Inputs(source, settings.image_size)
    model, head, classes = _classifier(source, auto, samples.class_names(), inputs, settings)
    position = {name: number for number, name in enumerate(classes)}
    numbers = [position[name] for name in samples.classes]
    reserve = DecodeReserve(data, settings)

    def load(index: int, *, augment: bool) -> dict[str, Tensor]:
        try:
            picture = reserve.open(data.path(index))
        except BadSample as cause:
            raise DataError(f"{shown(data.path(index))}: {cause}. Put it back, and run again to resume.") from None
        picture = varied(picture, flip=settings.flip) if augment else picture
        return inputs.of(picture) | {"labels": torch.tensor(numbers[samples.labels[index]])}

    return Job(
        model,
        inputs.processor,
        Part(indices[0], partial(load, augment=settings.augment)),
        Part(indices[1], partial(load, augment=False)),
        default_collate,
        data.digest.hexdigest(),
        head,
        classes,
        step=_loss,
        source=source.source,
        stored_dtype=source.stored_dtype,
    )


def _loss(model: Any, batch: dict[str, Tensor]) -> Tensor:
    """Not every image model takes labels."""
    logits = model(**{name: value for name, value in batch.items() if name != "labels"}).logits
    return F.cross_entropy(logits, batch["labels"])


def _auto_class(source: Pretrained) -> Any:
    config = source.config
    if source.offers(transformers.AutoModelForImageClassification, transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING):
        return transformers.AutoModelForImageClassification
    if any(hasattr(config, name) for name in ("num_channels", "image_size", "patch_size")):
        if source.offers(transformers.AutoModel, transformers.MODEL_MAPPING):
            return transformers.AutoModel
        if type(config) in transformers.MODEL_FOR_BACKBONE_MAPPING:
            return transformers.AutoBackbone
    raise ConfigError(
        f"{source.name} is a {shown(config.model_type)} model, which is no image classifier or backbone. "
        "Choose one such as facebook/dinov2-small, or for text use `truefit finetune text`."
    )


def _classifier(
    source: Pretrained, auto: Any, classes: list[str], inputs: "_Inputs", settings: ImageSettings
) -> tuple[Any, list[str], list[str]]:
    """It has run once, so that a model that cannot take the pictures is an error of the settings."""
    if auto is transformers.AutoModelForImageClassification:
        model, head, classes = source.classifier(auto, classes)
        with _as_misfit(source, settings), torch.no_grad():
            model(**inputs.example_for(model))
        return model, head, classes
    source.name_classes(classes)
    if getattr(source.config, "mask_ratio", None):  # a masked autoencoder would hide most of each picture
        source.config.mask_ratio = 0.0
    backbone, fresh = source.weights(auto)
    say(f"transformers has no classifier for {shown(source.config.model_type)}. The head goes to head.safetensors.")
    with _as_misfit(source, settings):
        model = HeadedBackbone(backbone, len(classes), inputs.example_for(backbone))
    return model, [*(f"backbone.{path}" for path in fresh), "classifier"], classes


@contextmanager
def _as_misfit(source: Pretrained, settings: ImageSettings) -> Iterator[None]:
    try:
        yield
    except (TruefitError, MemoryError):
        raise
    except Exception as error:
        way_out = "Change or leave out" if settings.image_size else "If that is about their size, set it with"
        raise ConfigError(
            f"{source.name} cannot take the pictures of its image processor: {cause_of(error)}. {way_out} --image-size."
        ) from None


class _Inputs:
    """A picture as the tensors of one row, which have the same shapes for every picture."""

    def __init__(self, source: Pretrained, size: int | None) -> None:
        config = getattr(source.config, "vision_config", None) or source.config
        self._grey = getattr(config, "num_channels", 3) == 1
        native = getattr(config, "image_size", None) or _USUAL_SIZE
        native = tuple(native) if isinstance(native, list | tuple) else (native, native)
        self.processor = _processor(source, native, self._grey)
        if self._grey:
            self.processor.do_convert_rgb = False
        self._square: int | None = None
        self._unused: set[str] = set()

        wide, tall = self._shape(96, 64), self._shape(64, 96)
        own = min(wide[-2:]) if getattr(self.processor, "do_resize", True) else min(native)
        if size is not None:
            _scale(self.processor, size, own)
        if wide != tall:
            self._square = size or own
            say("The image processor keeps each picture's shape. To form batches, the middle square is cut out first.")

    def of(self, picture: Image.Image) -> dict[str, Tensor]:
        if self._square:
            picture = ImageOps.fit(picture, (self._square, self._square))
        tensors = self.processor(images=picture.convert("L") if self._grey else picture, return_tensors="pt")
        rows = {name: value[0] for name, value in tensors.items() if name not in self._unused}
        return {name: value.float() if value.is_floating_point() else value for name, value in rows.items()}

    def example_for(self, model: Any) -> dict[str, Tensor]:
        """A batch of one. From now on, what this model does not take is left out."""
        row = self.of(Image.new("RGB", (64, 64)))
        self._unused = row.keys() - inspect.signature(model.forward).parameters.keys()
        return {name: value[None] for name, value in row.items() if name not in self._unused}

    def _shape(self, width: int, height: int) -> torch.Size:
        return next(iter(self.of(Image.new("RGB", (width, height))).values())).shape


def _processor(source: Pretrained, native: tuple[int, ...], grey: bool) -> Any:
    """The model's own. Some have none, and some have one that needs torchvision: a plain one then stands in."""
    try:
        return source.part(transformers.AutoImageProcessor, "the image processor of")
    except ConfigError as error:
        saved = get_image_processor_config(source.source)
        if saved and "torchvision" not in str(error).lower():
            raise
    half = [0.5] * (1 if grey else 3)
    options: dict[str, Any] = {"size": {"height": native[0], "width": native[1]}, "image_mean": half, "image_std": half}
    options |= {key: saved[key] for key in (*options, "resample", "crop_size") if saved.get(key) is not None}
    if saved:
        say(f"The image processor of {source.name} needs torchvision. A plain one with its size and means stands in.")
    else:
        say(f"{source.name} has no image processor. Pictures are resized to {native[1]}×{native[0]}, from -1 to 1.")
    # Before transformers had a class for each library, the plain name was the one for Pillow.
    plain = getattr(transformers, "BitImageProcessorPil", None) or transformers.BitImageProcessor
    return plain(**options, do_center_crop=bool(saved.get("do_center_crop")))


def _scale(processor: Any, size: int, own: int) -> None:
    """The change is saved with the processor, so the model is later given what it was trained on."""
    for name in ("size", "crop_size"):
        if sides := getattr(processor, name, None):
            scaled = {side: max(round(sides[side] * size / own), 1) for side in _SIDES if sides.get(side)}
            setattr(processor, name, type(sides)(**scaled))
