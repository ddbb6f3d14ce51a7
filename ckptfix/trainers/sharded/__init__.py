"""FSDP and DeepSpeed, which save a part of each tensor for each rank."""
