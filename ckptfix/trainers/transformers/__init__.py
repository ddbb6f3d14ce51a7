"""transformers' Trainer, with or without PEFT."""
