"""Weights that stay in their files, against transformers' own loading and a plain loop."""

import copy
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import truefit
from tests.support import fit, make_task, plain_loop, slow
from truefit import CheckpointError, ConfigError, Plan, adapters
from truefit.adapters.operations import merge_in_place
from truefit.core.absent import Offloaded

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

KINDS = ("weights", "gradients", "optimizer", "activations")
SIZES = {"vocab_size": 96, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, **HEADS, tie_word_embeddings=True),
    "gpt2": lambda: transformers.GPT2Config(vocab_size=96, n_embd=16, n_layer=2, n_head=2, n_positions=8),
    "mixtral": lambda: transformers.MixtralConfig(**SIZES, **HEADS, num_local_experts=2),
}


def saved(folder, name="llama"):
    torch.manual_seed(0)
    Auto.from_config(CONFIGS[name]()).bfloat16().save_pretrained(folder, max_shard_size="8KB")
    return folder


@pytest.fixture
def base(tmp_path):
    return saved(tmp_path / "base")


def lazy(folder, **options):
    return truefit.from_pretrained(Auto, folder, **{"dtype": torch.float32} | options)


def loaded(folder, **options):
    return Auto.from_pretrained(folder, **{"dtype": torch.float32} | options)


def with_lora(model):
    torch.manual_seed(1)
    adapters.add(model, "a", adapters.LoRA())
    return model


def task_of(model):
    tokens = torch.randint(96, (64, 6), generator=torch.Generator().manual_seed(0))
    data = [{"input_ids": row, "labels": row} for row in tokens]
    return make_task(
        model, data, step=None, batch_size=32, clip_norm=1.0, optimizer=lambda p: torch.optim.AdamW(p, 0.01)
    )


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", ["llama", slow("gpt2"), slow("mixtral")])
@pytest.mark.parametrize("dtype", ["auto", torch.float32])
def test_it_is_the_model_that_transformers_loads_and_saves(name, dtype, tmp_path):
    folder = saved(tmp_path / "base", name)
    model, expected = lazy(folder, dtype=dtype), loaded(folder, dtype=dtype)
    assert (type(model), model.dtype, model.training) == (type(expected), expected.dtype, False)
    assert all(isinstance(weight, Offloaded) for weight in model.parameters() if weight.ndim > 1)
    assert values(model) == values(expected)
    assert len(list(model.parameters())) == len(list(expected.parameters()))
    prompt = torch.tensor([[5, 9, 2]])
    assert torch.equal(model.generate(prompt, max_new_tokens=3), expected.generate(prompt, max_new_tokens=3))
    model.save_pretrained(tmp_path / "ours")
    expected.save_pretrained(tmp_path / "theirs")
    assert contents(tmp_path / "ours").keys() == contents(tmp_path / "theirs").keys()
    torch.testing.assert_close(
        *(load_file(tmp_path / n / "model.safetensors") for n in ("ours", "theirs")), rtol=0, atol=0
    )
    assert values(copy.deepcopy(model).double()) == values(expected)


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "all"])
@pytest.mark.parametrize("offload", [(), KINDS], ids=["loaded", "offloaded"])
def test_training_has_a_plain_loops_bits_and_leaves_the_files(base, adapt, offload):
    before = contents(base)
    expected, losses = plain_loop(task_of(adapt(loaded(base))))
    model = adapt(lazy(base))
    assert fit(task_of(model), Plan(offload=offload)).losses == losses
    assert isinstance(model.lm_head.weight, Offloaded) == bool(offload)
    assert values(model) == values(expected) and contents(base) == before


@pytest.mark.slow
@pytest.mark.parametrize("adapt", [with_lora, slow(lambda model: model)], ids=["lora", "all"])
def test_in_tiles_micro_batches_and_chunks(base, adapt, small_tiles):
    expected, losses = plain_loop(task_of(adapt(loaded(base, dtype=torch.float64))))
    model, plan = (
        adapt(lazy(base, dtype=torch.float64)),
        Plan(offload=KINDS, micro_batch=12, recompute=True, chunked_loss=True),
    )
    assert truefit.verify(task_of(model), plan, steps=1, device="cpu").ok and isinstance(
        model.lm_head.weight, Offloaded
    )
    run = fit(task_of(model), plan)
    assert run.way.startswith("gradient accumulation")
    torch.testing.assert_close(run.losses, losses, rtol=1e-6, atol=0)  # transformers takes its loss in float32
    torch.testing.assert_close(values(model), values(expected), rtol=0, atol=1e-4)


def test_pefts_lora_trains_and_saves(base, tmp_path):
    peft = pytest.importorskip("peft")

    def wrapped(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["o_proj"]))

    expected, losses = plain_loop(task_of(wrapped(loaded(base))))
    model = wrapped(lazy(base))
    assert fit(task_of(model), Plan(offload=KINDS)).losses == losses
    model.save_pretrained(tmp_path / "adapter")
    model.merge_and_unload().save_pretrained(tmp_path / "merged")
    assert values(loaded(tmp_path / "merged")) == values(expected.merge_and_unload())


def test_a_merged_export_in_the_dtype_that_it_came_in_takes_no_scratch(base, tmp_path):
    model, expected = with_lora(lazy(base)), with_lora(loaded(base))
    for each, plan in ((model, Plan(offload="weights")), (expected, Plan())):
        fit(task_of(each), plan)
    tier = model.lm_head.weight.backing.tier
    written = tier.written
    merge_in_place(model), merge_in_place(expected)
    model.bfloat16().save_pretrained(tmp_path / "merged")
    assert values(loaded(tmp_path / "merged", dtype="auto")) == values(expected.bfloat16()) != values(loaded(base))
    assert tier.written == written
    with pytest.raises(ConfigError, match="Save it to another folder"):
        model.save_pretrained(base)


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "all"])
@pytest.mark.parametrize(
    "offloads", [(KINDS, ()), ((), KINDS), slow((("optimizer",), ("weights", "gradients")))], ids=str
)
def test_a_run_resumes_under_any_other_offload(base, adapt, offloads, tmp_path):
    expected, losses = plain_loop(task_of(adapt(loaded(base))), 2)
    for steps, offload in zip((1, 4), offloads, strict=True):
        model = adapt(lazy(base) if offload else loaded(base))
        run = fit(task_of(model), Plan(offload=offload), run_dir=tmp_path / "run", max_steps=steps)
    assert run.losses == losses and values(model) == values(expected)
    assert not list((tmp_path / "run").glob("frozen/*"))


def changed(folder):
    path = sorted(folder.glob("*.safetensors"))[-1]
    tensors, times = {name: tensor * 2 for name, tensor in load_file(path).items()}, path.stat()
    save_file(tensors, folder / "new", {"format": "pt"})
    shutil.copyfile(folder / "new", path)
    return path, times


def test_a_source_file_that_changes_is_named(base, tmp_path):
    class Changes(truefit.Callback):
        def on_update(self, run):
            self.path = changed(base)[0] if run.steps == 2 else None

    options = {"plan": Plan(offload=KINDS), "run_dir": tmp_path / "run", "max_steps": 4, "checkpoint_every": 1}
    with pytest.raises(CheckpointError, match="has changed since the model was loaded") as error:
        fit(task_of(with_lora(lazy(base))), callbacks=[changes := Changes()], **options)
    assert str(changes.path) in str(error.value)
    path, times = changed(base)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    with pytest.raises(CheckpointError, match=f"{path.name} has changed since"):
        fit(task_of(with_lora(lazy(base))), **options)


def test_a_new_head_starts_as_transformers_starts_it(base):
    models = []
    for load in (truefit.from_pretrained, lambda cls, *args, **kwargs: cls.from_pretrained(*args, **kwargs)):
        torch.manual_seed(0)
        models.append(load(transformers.AutoModelForSequenceClassification, base, num_labels=3))
    assert values(models[0]) == values(models[1])
    with pytest.raises(ConfigError, match="Leave out device_map"):
        lazy(base, device_map="auto")
