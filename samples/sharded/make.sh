#!/usr/bin/env bash
# Writes each sample, or those named, into the current folder. The ZeRO ones need deepspeed and a C++ compiler.
set -euo pipefail
script=$(dirname "$0")/train.py
while read -r name flags; do
    [[ $# -eq 0 || " $* " == *" $name "* ]] || continue
    rm -rf "$name"
    # shellcheck disable=SC2086
    python -m torch.distributed.run --standalone --local_addr 127.0.0.1 --nproc_per_node 2 \
        "$script" $flags --output_dir "$name" </dev/null
    find "$name" \( -name 'zero_to_*.py' -o -name README.md \) -delete  # DeepSpeed's code, and PEFT's empty card.
done <<'SAMPLES'
fsdp --engine fsdp
fsdp-full-trainer --engine fsdp-full --loop trainer
fsdp-trainer-lora --engine fsdp --loop trainer --lora
zero2-bf16 --engine zero2 --bf16
zero3-trainer --engine zero3 --loop trainer
zero3-trainer-lora --engine zero3 --loop trainer --lora
zero3-lora --engine zero3 --loop deepspeed --lora
SAMPLES
