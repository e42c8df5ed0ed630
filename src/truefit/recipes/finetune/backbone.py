"""A classifier for an image model that transformers has no classification class for."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.modeling_outputs import ImageClassifierOutput

from truefit.recipes.finetune.pretrained import start_afresh


class HeadedBackbone(nn.Module):
    """The backbone is saved as it came, and the head in a file beside it."""

    def __init__(self, backbone: Any, classes: int, example: dict[str, Tensor]) -> None:
        super().__init__()
        self.backbone = backbone
        with torch.no_grad():
            self.classifier = nn.Linear(self._features(example).shape[1], classes)
        start_afresh(self.classifier)
        self.eval()

    def forward(self, **inputs: Tensor) -> ImageClassifierOutput:
        return ImageClassifierOutput(logits=self.classifier(self._features(inputs)))

    def save_head(self, folder: Path) -> None:
        save_file(self.classifier.state_dict(), folder / "head.safetensors")

    def _features(self, inputs: dict[str, Tensor]) -> Tensor:
        output = self.backbone(**inputs)
        if output.get("pooler_output") is not None:
            return output["pooler_output"].flatten(1)
        states = output["feature_maps"][-1] if "feature_maps" in output else output["last_hidden_state"]
        return states.mean((2, 3)) if states.ndim == 4 else states.mean(1)
