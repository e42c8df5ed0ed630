import json
import shutil

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image
from safetensors.torch import load_file

from tests.recipes.finetune import toys
from truefit import BudgetError
from truefit.core.randomness import CPU
from truefit.memory import gauge, heap
from truefit.recipes.finetune.decode_reserve import DecodeReserve
from truefit.recipes.finetune.picture_data import PictureData
from truefit.recipes.finetune.read_context import ReadContext
from truefit.recipes.finetune.settings import ImageSettings


@pytest.fixture
def data(tmp_path):
    toys.write_pictures(tmp_path / "data/Train", 3)
    toys.write_pictures(tmp_path / "data/val", 2, start=10)
    return tmp_path / "data"


def held_out(data, label2id, mode="RGB"):
    files = sorted(data.glob("val/*/*"))
    processor = hf.AutoImageProcessor.from_pretrained("run/model")
    pixels = processor([Image.open(file).convert(mode) for file in files], return_tensors="pt").pixel_values
    return pixels, torch.tensor([label2id[file.parent.name] for file in files])


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        (toys.vit, ["--lora", 2]),
        (toys.dinov2, ["--lora", 2, "--image-size", 8]),
        (toys.resnet, ["--lora", 2]),
        (toys.resnet, ["--epochs", 12]),  # its last batch would be one row of one pixel
    ],
)
def test_the_export_scores_what_was_printed(build, flags, finetune, model, data):
    done = finetune("image", model(build), data, "--epochs", 3, "--batch-size", 8, "--lr", 0.01, *flags)
    merged = hf.AutoModelForImageClassification.from_pretrained("run/model")
    assert merged.config.id2label == dict(enumerate(toys.COLOURS))
    pixels, labels = held_out(data, merged.config.label2id)
    assert pixels.shape[-1] == (8 if "--image-size" in flags else 16)
    logits, after = merged(pixels).logits, done.record["after"]
    assert F.cross_entropy(logits, labels).item() == pytest.approx(after["loss"], rel=1e-5)
    assert after["loss"] < done.record["before"]["loss"]
    assert done.stdout.splitlines()[2].endswith(f"{(logits.argmax(1) == labels).float().mean():.1%}")
    if "--lora" in flags:
        base = hf.AutoModelForImageClassification.from_pretrained(model(build), num_labels=3)
        torch.testing.assert_close(peft.PeftModel.from_pretrained(base, "run/adapter")(pixels).logits, logits)
        assert all(t.any() for key, t in load_file("run/adapter/adapter_model.safetensors").items() if "lora_B" in key)


def test_a_backbone_with_no_classifier_and_no_processor(finetune, model, data):
    done = finetune("image", model(toys.grey_mae), data, "--steps", 2, "--lora", 2, "--lr", 0.01)
    merged = hf.AutoModel.from_pretrained("run/model")
    adapted = peft.PeftModel.from_pretrained(
        hf.AutoModel.from_pretrained(model(toys.grey_mae), mask_ratio=0.0), "run/adapter"
    )
    pixels, labels = held_out(data, merged.config.label2id, "L")
    for backbone in (merged, adapted):
        logits = F.linear(backbone(pixels).last_hidden_state.mean(1), **load_file("run/model/head.safetensors"))
        assert F.cross_entropy(logits, labels).item() == pytest.approx(done.record["after"]["loss"], rel=1e-5)


def test_a_head_is_kept_for_the_same_classes_alone(finetune, model, data):
    first = finetune("image", model(toys.vit), data, "--steps", 3, "--lr", 0.02, out="first")
    again = finetune("image", "first/model", data, "--steps", 1, out="again")
    assert again.record["before"] == pytest.approx(first.record["after"])
    for part in ("Train", "val"):
        (data / part / "red").rename(data / part / "rose")
    other = finetune("image", "first/model", data, "--steps", 1, out="other")
    assert other.record["before"]["loss"] == pytest.approx(torch.tensor(3.0).log().item(), abs=0.02)


@pytest.mark.parametrize("changes", [{"do_center_crop": False}, {"image_processor_type": "DINOv3ViTImageProcessor"}])
def test_processors_that_keep_shapes_or_need_torchvision(changes, finetune, model, data, tmp_path):
    file = shutil.copytree(model(toys.dinov2), tmp_path / "odd") / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    toys.picture((0, 0, 0), 0).resize((16, 60)).save(data / "val/red/tall.png")
    finetune("image", "odd", data, "--steps", 1)
    assert hf.AutoImageProcessor.from_pretrained("run/model").size["shortest_edge"] == 20


def test_bad_pictures_stop_the_run_or_are_listed(finetune, model, data, tmp_path):
    whole = (data / "val/red/10.png").read_bytes()
    (data / "Train/red/cut.png").write_bytes(whole[:200])
    (data / "val/\x1b[31mnew").mkdir()
    (data / "val/\x1b[31mnew/a.png").write_bytes(whole)
    stopped = finetune("image", model(toys.vit), data, code=2).stderr
    assert "cut.png: it cannot be read" in stopped
    assert "\\x1b[31mnew' is found only in the validation data" in stopped
    assert "\x1b" not in stopped
    assert not (tmp_path / "run").exists()
    done = finetune("image", model(toys.vit), data, "--steps", 1, "--skip-bad")
    assert "9 samples for training, 6 for validation" in done.stderr
    listed = (tmp_path / "run/skipped.txt").read_text().splitlines()
    assert len(listed) == 2
    assert all(line in stopped and line in done.stderr for line in listed)


def test_room_for_a_large_picture_is_part_of_what_the_planner_sees(data):
    Image.new("L", (2500, 2000), 7).save(large := data / "Train/red/large.png")
    settings = ImageSettings(model="m", data=data, out=data.parent / "run", memory="100GB", device="cpu")
    with ReadContext(settings.out, skip_bad=False) as context:
        pictures = PictureData(settings, context)
    heap.release(CPU)
    before = gauge.used(CPU)
    room = DecodeReserve(pictures, settings)
    assert room.open(large).getpixel((0, 0)) == (7, 7, 7)
    assert gauge.used(CPU) - before > 2500 * 2000 * 8  # two copies, as Pillow holds them
    with pytest.raises(BudgetError, match="Opening the largest picture takes 60 MB"):
        DecodeReserve(pictures, settings.model_copy(update={"memory": before}))
