"""The defects that only transformers' Trainer and PEFT's own files have."""
