import json
import shutil

import transformers as hf

from tests.recipes.finetune import toys


def test_settings_that_transformers_would_not_save_are_exported_as_they_came(finetune, model, tmp_path):
    source = shutil.copytree(model(toys.gpt), tmp_path / "source")
    (source / "generation_config.json").write_text(json.dumps({"temperature": 0.6}))
    turns = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
    data = toys.write_rows(tmp_path / "rows.jsonl", [{"messages": turns}] * 32)
    finetune("text", source, data, "--val-data", data, "--steps", 1, "--lora", 2)
    settings = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").generation_config
    assert (settings.temperature, bool(settings.do_sample)) == (0.6, False)
