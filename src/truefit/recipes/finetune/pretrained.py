"""Loading a model and its parts from transformers, inside the budget and with errors that name the way out."""

import copy
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, logging
from transformers.utils.hub import cached_file

from truefit.checkpoint.pretrained import from_pretrained
from truefit.core.arguments import format_bytes
from truefit.core.devices import resolve_device
from truefit.core.errors import BudgetError, ConfigError, TruefitError
from truefit.core.randomness import CPU
from truefit.memory import gauge
from truefit.offload.moving import is_worth_offloading, move_in, zeros
from truefit.offload.storage import Tier
from truefit.recipes.finetune.settings import Machine
from truefit.recipes.finetune.wording import cause_of, listed, say, shown

LOADED_AT_ONCE = 4_000_000  # parameters, which no plan would offload

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HARMLESS_TO_LOAD = 30_000_000  # bytes. The planner can then name the smallest budget that works
_HEAD_SPREAD = 0.002  # a wider start is noise in the scores, which a short run does not train away


@contextmanager
def quietly() -> Iterator[None]:
    """transformers warns of the new head, which is the point here. Its bars are for terminals."""
    level, hide_bars = logging.get_verbosity(), logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    logging.set_verbosity_error()
    if hide_bars:
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if hide_bars:
            logging.enable_progress_bar()


class Pretrained:
    """A model's name or folder. Its code runs only if the settings say so."""

    def __init__(self, model: str, settings: Machine, *, zeros: bool = False) -> None:
        """With `zeros`, its weights are never read or fetched, and zeros that take no memory stand for them."""
        self._settings, self._zeros = settings, zeros
        path = os.path.expanduser(model)  # noqa: PTH111 - that of Path raises for an unknown user
        self.name, self._is_folder = shown(model), os.path.isdir(path)  # noqa: PTH112
        self.source = os.path.abspath(path) if self._is_folder else model  # noqa: PTH100
        if not self._is_folder and (os.path.lexists(path) or not _HUB_NAME.fullmatch(path)):
            raise ConfigError(
                f"--model: {self.name} is neither a folder nor a name on the Hugging Face Hub. Give the folder that "
                "save_pretrained wrote, or a name such as facebook/dinov2-small."
            )
        self.config = self.part(transformers.AutoConfig, "the model")
        self.stored_dtype: torch.dtype | None = getattr(self.config, "dtype", None)

    def part(self, auto: Any, what: str, **options: Any) -> Any:
        with self._explained(what):
            return auto.from_pretrained(self.source, trust_remote_code=self._settings.trust_remote_code, **options)

    def offers(self, auto: Any, mapping: Any) -> bool:
        """Whether transformers, or the model's own code, has a class for this job."""
        return type(self.config) in mapping or auto.__name__ in (getattr(self.config, "auto_map", None) or ())

    def weights(self, auto: Any, *, new_head: bool = False) -> tuple[Any, list[str]]:
        """The model in float32, and the paths of its modules that start at random. A large one stays in its files."""
        with self._explained("the weights of"), torch.device("meta"):
            trusted = self._settings.trust_remote_code
            sketch = auto.from_config(copy.deepcopy(self.config), dtype=torch.float32, trust_remote_code=trusted)
        if self._zeros:
            return _with_zeros(sketch, Tier(CPU, self._settings.offload_dir)).eval(), []
        count = sum(weight.numel() for weight in sketch.parameters())
        if count > LOADED_AT_ONCE:
            self._require_room(count)
            auto = SimpleNamespace(from_pretrained=partial(from_pretrained, auto))
        options = {"dtype": torch.float32, "ignore_mismatched_sizes": new_head, "output_loading_info": True}
        model, found = self.part(auto, "the weights of", config=self.config, **options)
        absent = {*found["missing_keys"], *(key for key, *_ in found["mismatched_keys"])}
        names = [name for name, _ in model.named_parameters()]
        fresh = [name for name in names if name in absent]
        if len(fresh) > len(names) / 2:
            raise ConfigError(
                f"{self.name} lacks most weights of a {type(model).__name__}: {listed(fresh)}. Choose another --model."
            )
        return model, list(dict.fromkeys(name.rpartition(".")[0] for name in fresh if "." in name))

    def name_classes(self, classes: list[str]) -> None:
        self.config.id2label = dict(enumerate(classes))
        self.config.label2id = {name: number for number, name in enumerate(classes)}
        self.config.problem_type = "single_label_classification"

    def classifier(self, auto: Any, classes: list[str]) -> tuple[Any, list[str], list[str]]:
        """The model, the paths of its head, and the classes in its order. A head for the same classes is kept."""
        known = [name for _, name in sorted((getattr(self.config, "id2label", None) or {}).items())]
        same = sorted(map(str, known)) == sorted(classes)
        self.name_classes(classes := list(map(str, known)) if same else classes)
        model, fresh = self.weights(auto, new_head=True)
        layers = [(path, part) for path, part in model.named_modules() if isinstance(part, nn.Linear)]
        head = [(path, layer) for path, layer in layers if layer.out_features == len(classes)][-1:]
        for path, layer in head:
            if same and path not in fresh:
                say("The model has a head for these classes, which is kept.")
            else:
                start_afresh(layer)
        return model, list(dict.fromkeys([*fresh, *(path for path, _ in head)])), classes

    def _require_room(self, count: int) -> None:
        """For those of so many parameters that are in no safetensors file, and so must be held."""
        settings, stored = self._settings, self.stored_dtype
        with self._explained("the weights of"):
            found = partial(cached_file, self.source, _raise_exceptions_for_missing_entries=False)
            if file := found(SAFE_WEIGHTS_NAME):
                with safe_open(file, "pt") as opened:
                    count -= sum(math.prod(opened.get_slice(key).get_shape()) for key in opened.keys())  # noqa: SIM118
            elif found(SAFE_WEIGHTS_INDEX_NAME):
                return
        size = count * (4 + (stored.itemsize if isinstance(stored, torch.dtype) and stored != torch.float32 else 0))
        bounded = settings.memory is not None and resolve_device(settings.device).type == "cpu"
        room, used = (settings.memory or 0) if bounded else gauge.capacity(CPU), gauge.used(CPU)
        if size > _HARMLESS_TO_LOAD and used + size > room:
            raise BudgetError(
                f"Loading {self.name} takes {format_bytes(used + size)} with Python and its libraries, and "
                f"{'--memory is' if bounded else 'there is room for'} {format_bytes(room)}. Training takes more. "
                "Weights in safetensors files could stay on disk. Give it more memory, or choose another model."
            )

    @contextmanager
    def _explained(self, what: str) -> Iterator[None]:
        try:
            yield
        except (TruefitError, MemoryError):
            raise
        except Exception as error:  # files from elsewhere fail in errors of many classes
            if "trust_remote_code" in str(error) and not self._settings.trust_remote_code:
                raise ConfigError(
                    f"{self.name} needs code of its own, which was not run. If you have read it and trust it, pass "
                    "--trust-remote-code."
                ) from None
            way_out = (
                "The folder must hold what save_pretrained writes, for the model and for its tokenizer or processor."
                if self._is_folder
                else "No folder has that name. Check the spelling and the network; a gated model needs `hf auth login`."
            )
            raise ConfigError(f"Cannot load {what} {self.name}: {cause_of(error)}. {way_out}") from None


def _with_zeros(sketch: Any, tier: Tier) -> Any:
    """In place of each tensor on the meta device. Those that are tied stay so."""
    made: dict[torch.Tensor, torch.Tensor] = {}
    for module in sketch.modules():
        for name, form in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if form not in made:
                is_weight, lazy = isinstance(form, nn.Parameter), zeros(form, CPU, tier)
                values = lazy if is_weight and is_worth_offloading(lazy) else torch.zeros_like(form, device=CPU)
                made[form] = nn.Parameter(values, form.requires_grad) if is_weight else values
            setattr(module, name, made[form])
    return sketch


def start_afresh(head: nn.Linear) -> None:
    move_in(head.weight)
    nn.init.normal_(head.weight, std=_HEAD_SPREAD)
    if head.bias is not None:
        nn.init.zeros_(head.bias)
