"""The settings of a run, from its flags and its YAML file. Nothing else uses pydantic or PyYAML."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from truefit.core.arguments import parse_memory
from truefit.core.errors import ConfigError, DataError
from truefit.recipes.finetune.text_files import MOST_NESTING, chunks_of
from truefit.recipes.finetune.wording import cause_of, nearest, quoted, shown

_LONGEST_FILE = 100_000
_NULL = "tag:yaml.org,2002:null"
_ELSEWHERE = {  # what transformers calls some of the settings
    "learning_rate": "lr",
    "lr_scheduler_type": "schedule",
    "warmup_ratio": "warmup",
    "warmup_steps": "warmup",
    "eval_steps": "validate_every",
    "report_to": "log",
    "output_dir": "out",
}


def _path(text: Any) -> Path:
    if not isinstance(text, str | Path) or not str(text).strip() or "\0" in str(text):
        raise ValueError("Give a path")
    return Path(text).expanduser() if str(text).startswith("~/") else Path(text)


def _encoding(name: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except LookupError:
        raise ValueError("Give the name of an encoding, such as cp1252") from None
    return name


_Path = Annotated[Path, BeforeValidator(_path)]
_Count = Annotated[int, Field(ge=1, le=10**9)]
_Rate = Annotated[float, Field(gt=0)]
_Name = Annotated[str, Field(min_length=1)]


def _warmup(value: float) -> float:
    if value >= 1 and not value.is_integer():
        raise ValueError("Give a number of updates, or a share of the run below 1")
    return value


def _names(value: Any) -> Any:
    return list(dict.fromkeys(re.findall(r"[^,\s]+", value.lower()))) if isinstance(value, str) else value


def _spelt(**names: str) -> BeforeValidator:
    """Other names for a choice. A dtype of torch's is taken by its name."""
    return BeforeValidator(lambda value: names.get(name := str(value).strip().lower().removeprefix("torch."), name))


class Machine(BaseModel):
    """Where a model runs."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    memory: Annotated[int | None, BeforeValidator(parse_memory)] = None
    offload_dir: _Path | None = None
    device: Annotated[str, BeforeValidator(str)] = "auto"
    precision: Annotated[Literal["bf16", "fp16"], _spelt(bfloat16="bf16", float16="fp16")] | None = None
    trust_remote_code: bool = False


class GenerateSettings(Machine):
    system: str | None = None
    chat: bool | None = None
    max_tokens: _Count = 256
    temperature: Annotated[float, Field(ge=0)] = 0.0


class Settings(Machine):
    """None stands for a default that depends on the model or the data."""

    model: _Name
    data: _Path
    out: _Path
    val_data: _Path | None = None
    val_share: Annotated[float, Field(gt=0, lt=1)] | None = None
    encoding: Annotated[str, AfterValidator(_encoding)] = "utf-8"
    label_column: _Name | None = None
    skip_bad: bool = False

    dry_run: bool = False
    checkpoint_every: _Count | None = None
    validate_every: _Count | None = None
    log: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(_names)] = []
    export_dtype: (
        Annotated[Literal["float32", "bfloat16", "float16"], _spelt(fp32="float32", bf16="bfloat16", fp16="float16")]
        | None
    ) = None
    adapter_only: bool = False

    epochs: _Count | None = None
    steps: _Count | None = None
    batch_size: _Count | None = None
    lr: _Rate | None = None
    head_lr: _Rate | None = None
    warmup: Annotated[float, Field(ge=0), AfterValidator(_warmup)] | None = None
    schedule: Annotated[Literal["cosine", "linear", "constant"], _spelt()] = "cosine"
    weight_decay: Annotated[float, Field(ge=0)] = 0.01
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    lora: Annotated[int, Field(ge=1, le=4096)] | None = None
    lora_alpha: _Rate | None = None
    lora_dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    lora_targets: Annotated[list[_Name], Field(min_length=1)] | None = None


class ImageSettings(Settings):
    path_column: _Name | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    augment: bool = True
    flip: bool = True


class TextSettings(Settings):
    text_column: _Name | None = None
    max_length: Annotated[int, Field(ge=4)] | None = None
    chat_template: _Name | None = None
    beta: _Rate | None = None
    answers: Annotated[int, Field(ge=0, le=100)] = 3


_Kind = TypeVar("_Kind", bound=Machine)


def read_settings(kind: type[_Kind], flags: Mapping[str, Any], config: Path | None) -> _Kind:
    """A flag that is not None wins over the file."""
    values, places = _read_config(config, kind) if config else ({}, {})
    for key, value in flags.items():
        if value is not None:
            _require_known(key, kind, "There")
            values[key], places[key] = value, _flag(key)
    try:
        settings = kind(**values)
    except ValidationError as errors:
        raise ConfigError("\n".join(_explain(error, places) for error in errors.errors()[:10])) from None
    for key in ("lora_alpha", "lora_targets", "lora_dropout", "adapter_only") if isinstance(settings, Settings) else ():
        if getattr(settings, key) and "lora" not in values:
            raise ConfigError(f"{places[key]} has no effect without LoRA. Add --lora RANK, or leave it out.")
    if isinstance(settings, Settings) and settings.adapter_only and settings.export_dtype:
        raise ConfigError(f"{places['export_dtype']} is for the merged model, and only the adapter is to be written.")
    return settings


def _require_known(key: str, kind: type[Machine], subject: str) -> None:
    if key not in kind.model_fields:
        meant = _ELSEWHERE.get(key) or nearest(key, kind.model_fields)
        hint = f"Did you mean {meant}?" if meant else f"The settings are {', '.join(kind.model_fields)}."
        raise ConfigError(f"{subject} is no setting {quoted(key)}. {hint}")


def _flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def _explain(error: Any, places: Mapping[str, str]) -> str:
    key = error["loc"][0]
    if error["type"] == "missing":
        return f"{_flag(key)} is missing. Give the flag, or {key} in the file of --config."
    wanted = shown(error["msg"].removeprefix("Value error, ").replace("Input should", "It should")).rstrip(".")
    return f"{places[key]} is {quoted(str(error['input']))}. {wanted}."


def _read_config(path: Path, kind: type[Machine]) -> tuple[dict[str, Any], dict[str, str]]:
    """The values, as text so that YAML guesses no types, and where each stands."""
    values: dict[str, Any] = {}
    places: dict[str, str] = {}
    for name, node in _entries(path):
        where = f"{shown(path)}, line {name.start_mark.line + 1}"
        key = name.value.strip().lower().replace("-", "_") if isinstance(name, yaml.ScalarNode) else ""
        if key == "trust_remote_code":
            raise ConfigError(f"{where}: a file cannot allow a model's code to run. Pass --trust-remote-code.")
        _require_known(key, kind, f"{where}: there")
        if key in places:
            raise ConfigError(f"{where}: {key} is set a second time. Keep one.")
        places[key] = f"{where}: {key}"
        if isinstance(node, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in node.value):
            values[key] = [item.value for item in node.value]
        elif not isinstance(node, yaml.ScalarNode) or not node.tag.startswith("tag:yaml.org") or "python" in node.tag:
            raise ConfigError(f"{places[key]} must be one plain value, as in `lora: 8`.")
        elif node.tag != _NULL:
            values[key] = node.value
    return values, places


def _entries(path: Path) -> list[tuple[yaml.Node, yaml.Node]]:
    text = ""
    try:
        for chunk in chunks_of(path, "utf-8", "Save it as UTF-8."):
            if len(text := text + chunk) > _LONGEST_FILE:
                raise ConfigError(f"{shown(path)} has over {_LONGEST_FILE:,} characters. --config takes settings.")
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_NESTING:
                raise ConfigError(f"{shown(path)} is nested over {MOST_NESTING} deep. Write `key: value` lines.")
        root = yaml.compose(text, yaml.SafeLoader)
    except DataError as error:
        raise ConfigError(f"--config: {error}") from None
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = shown(path) + (f", line {mark.line + 1}" if mark else "")
        raise ConfigError(f"{where}: this is not YAML: {shown(problem or cause_of(error))}. Correct it.") from None
    if root is None or root.tag == _NULL:
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{shown(path)}, line {root.start_mark.line + 1}: write `key: value` lines, as in `lora: 8`.")
    return root.value
