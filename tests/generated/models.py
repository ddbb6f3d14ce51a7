"""The tiny models that train.py trains, with their adapters, batches and losses."""

import diffusers
import peft
import torch
import transformers

TOKENS, LENGTH, WIDTH = 16, 4, 8
_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_JOINT_ATTENTION = [*_ATTENTION, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]
_ADAPTED_LAYERS = {
    "plain": ["query", "value"],
    "llama": ["q_proj", "v_proj"],
    "unet": _ATTENTION,
    "flux": _JOINT_ATTENTION,
    # Only the main blocks are adapted, so that every adapted layer has a name that Flux has too.
    "hunyuan_video": [f"transformer_blocks.0.attn.{layer}" for layer in _JOINT_ATTENTION],
}
_DIFFUSION_TRANSFORMER = {
    "in_channels": 4,
    "num_layers": 1,
    "num_single_layers": 1,
    "num_attention_heads": 1,
    "attention_head_dim": WIDTH,
    "pooled_projection_dim": WIDTH,
}


class MaskedAttention(torch.nn.Module):
    """Causal attention whose mask is a saved buffer that holds -inf, as in many hand-written language models."""

    def __init__(self):
        super().__init__()
        self.query = torch.nn.Linear(WIDTH, WIDTH)
        self.value = torch.nn.Linear(WIDTH, WIDTH, bias=False)
        self.register_buffer("attn_bias", torch.full((LENGTH, LENGTH), -torch.inf).triu(1))

    def forward(self, hidden):
        scores = self.query(hidden) @ hidden.transpose(1, 2) / WIDTH + self.attn_bias
        return hidden + scores.softmax(-1) @ self.value(hidden)


class PlainModel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(TOKENS, WIDTH)
        self.blocks = torch.nn.Sequential(MaskedAttention(), MaskedAttention())
        self.dropout = torch.nn.Dropout(0.1)
        self.head = torch.nn.Linear(WIDTH, TOKENS)

    def forward(self, input_ids, labels, num_items_in_batch=None):
        logits = self.head(self.blocks(self.dropout(self.embedding(input_ids))))
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())}


def base_model(name):
    """Build the same base model at each call, as if it had been downloaded."""
    torch.manual_seed(0)
    if name == "plain":
        return PlainModel()
    if name == "llama":
        config = transformers.LlamaConfig(
            vocab_size=TOKENS,
            hidden_size=WIDTH,
            intermediate_size=12,
            num_hidden_layers=1,
            num_attention_heads=2,
            attention_dropout=0.1,
            initializer_range=0.2,
        )
        return transformers.LlamaForCausalLM(config)
    if name == "unet":
        return diffusers.UNet2DConditionModel(
            sample_size=2,
            block_out_channels=(WIDTH,),
            down_block_types=("DownBlock2D",),
            up_block_types=("UpBlock2D",),
            layers_per_block=1,
            norm_num_groups=2,
            attention_head_dim=2,
            cross_attention_dim=WIDTH,
        )
    if name == "flux":
        return diffusers.FluxTransformer2DModel(
            **_DIFFUSION_TRANSFORMER, joint_attention_dim=WIDTH, axes_dims_rope=(2, 2, 4)
        )
    return diffusers.HunyuanVideoTransformer3DModel(
        **_DIFFUSION_TRANSFORMER,
        out_channels=4,
        num_refiner_layers=1,
        patch_size=1,
        guidance_embeds=False,
        text_embed_dim=WIDTH,
        rope_axes_dim=(2, 2, 4),
    )


def _adapter_config(args):
    layers = _ADAPTED_LAYERS[args.model]
    if args.adapter == "lora":
        return peft.LoraConfig(
            r=args.rank,
            lora_alpha=args.lora_alpha,
            use_dora=args.use_dora,
            use_rslora=args.use_rslora,
            target_modules=layers,
        )
    if args.adapter == "vera":
        return peft.VeraConfig(r=args.rank, target_modules=layers)
    if args.adapter == "ia3":
        return peft.IA3Config(target_modules=layers, feedforward_modules=[])
    config_class = {"loha": peft.LoHaConfig, "lokr": peft.LoKrConfig}[args.adapter]
    return config_class(r=args.rank, alpha=args.rank, target_modules=layers)


def trained_model(args):
    model = base_model(args.model)
    torch.manual_seed(args.seed)
    if args.adapter == "lora" and isinstance(model, diffusers.ModelMixin) and args.saving != "peft_hooks":
        model.requires_grad_(False)
        model.add_adapter(_adapter_config(args))
    elif args.adapter != "none":
        model = peft.get_peft_model(model, _adapter_config(args))
    if args.bf16_weights:
        model.to(torch.bfloat16)
    return model.train()


def wrapped(model, args):
    if args.wrapping == "module":
        return torch.nn.DataParallel(model)
    if args.wrapping == "compile":
        # Only the smallest model is really traced, since any other would take seconds. The others get the wrapper
        # and its keys, and run as they are.
        is_traced = args.model == "plain" and args.adapter == "none"
        torch.compiler.set_stance("default" if is_traced else "force_eager")
        return torch.compile(model, backend="eager")
    return model


def text(seed, rows):
    return torch.randint(TOKENS, (rows, LENGTH), generator=torch.Generator().manual_seed(seed))


def loss(model, args, step):
    """The data depends only on the seed and the step. Noise and dropout come from the global random state."""
    data_seed = args.seed * 1000 + step
    if args.model in ("plain", "llama"):
        tokens = text(data_seed, rows=4)
        return model(input_ids=tokens, labels=tokens)["loss"]

    dtype = torch.bfloat16 if args.bf16_weights else torch.float32
    generator = torch.Generator().manual_seed(data_seed)
    shape = {"unet": (2, 4, 2, 2), "flux": (2, 4, 4), "hunyuan_video": (2, 4, 1, 2, 2)}[args.model]
    noise = torch.randn(shape)
    noisy = (torch.randn(shape, generator=generator) + noise).to(dtype)
    prompt = torch.randn(2, LENGTH, WIDTH, generator=generator).to(dtype)
    inputs = {"timestep": torch.rand(2), "encoder_hidden_states": prompt, "return_dict": False}
    if args.model != "unet":
        inputs["pooled_projections"] = prompt.mean(1)
    if args.model == "flux":
        inputs |= {"img_ids": torch.arange(12.0).view(4, 3), "txt_ids": torch.zeros(LENGTH, 3)}
    if args.model == "hunyuan_video":
        inputs["encoder_attention_mask"] = torch.ones(2, LENGTH)
    return torch.nn.functional.mse_loss(model(noisy, **inputs)[0].float(), noise)
