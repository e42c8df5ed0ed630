"""From files and a model's name to a fine-tuned model. The files are checked before torch is imported."""
