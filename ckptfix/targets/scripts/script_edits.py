"""Check whether a script builds its adapter and its optimizer as diffusers' own scripts do.

People edit those scripts and keep their names. A name then says nothing of the layers, the order or the settings, and a
flag says nothing of a value that the script has fixed.
"""

import ast
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property

# This maps the keyword arguments of an optimizer or a `LoraConfig` to the flags that give them in diffusers' scripts.
_FLAGS = {
    "r": ("rank",),
    "lora_alpha": ("lora_alpha",),
    "use_dora": ("use_dora",),
    "use_rslora": ("use_rslora",),
    "betas": ("adam_beta1", "adam_beta2"),
    "eps": ("adam_epsilon",),
    "weight_decay": ("adam_weight_decay",),
}
_OTHER_KEYWORDS = {
    "fused",
    "amsgrad",
    "rank_pattern",
    "alpha_pattern",
    "modules_to_save",
    "exclude_modules",
    "layers_to_transform",
}
RESCALING = {"scaling", "set_scale", "scale_layer", "scale_lora_layers", "set_adapters"}
_MORE_LAYERS = re.compile(
    "train_norm_layers|train_text_encoder_ti|x_embedder|all-linear|only_target_transformer_blocks"
)
_STOCK_OPTIMIZERS = {"AdamW", "AdamW8bit"}
_TORCH_SCHEDULER = re.compile(r"[A-Z]\w+LR|ReduceLROnPlateau|CosineAnnealingWarmRestarts")
# The stock scripts do that to a text encoder's embeddings, for gradient checkpointing.
_UNFREEZING = re.compile(r"(?!.*embeddings).*\.requires_grad_\(True\)")
_BLOCKS = re.compile(r"(down|up|transformer)_blocks|mid_block")
_PLAIN_CALLS = {"list", "filter", "chain", "parameters", "get_input_embeddings", "append", "extend"}
_UNET_LAYERS = {"to_q", "to_k", "to_v", "to_out.0"}
_ADDED_LAYERS = {"add_k_proj", "add_v_proj"}


def name_of(node: ast.AST) -> str | None:
    """Return the name of a variable, an attribute or a keyword argument."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.arg if isinstance(node, ast.keyword) else None


def fallbacks(nodes: Sequence[ast.AST]) -> set[ast.AST]:
    """Return the attributes that are assigned only if they have no value, as after `if args.alpha is None:`."""
    found: set[ast.AST] = set()
    for node in nodes:
        match node:
            case ast.If(ast.Compare(tested, [ast.Is()], [ast.Constant(None)]), [ast.Assign([target])]):
                pass
            case ast.Assign([target], ast.BoolOp(ast.Or(), [tested, _])):
                pass
            case _:
                continue
        if ast.unparse(tested) == ast.unparse(target):
            found.add(target)
    return found


class Building:
    """The calls with which a script builds its optimizer and its LoRA."""

    def __init__(self, nodes: Sequence[ast.AST]) -> None:
        self._nodes, self._fallbacks = nodes, fallbacks(nodes)
        assignments = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)]
        self._optimizers = [
            node.value
            for node in assignments
            if isinstance(node.value, ast.Call) and [name_of(target) for target in node.targets] == ["optimizer"]
            if name_of(node.value.func) != "prepare"
        ]
        self._adapters = [node for node in nodes if isinstance(node, ast.Call) and name_of(node.func) == "LoraConfig"]
        self._keywords = [keyword for call in (*self._optimizers, *self._adapters) for keyword in call.keywords]

    def fixed_flags(self) -> frozenset[str]:
        """Return the flags whose values can't be trusted, because the script has a number or a formula there."""
        fixed = (keyword.arg for keyword in self._keywords if not _is_passed_on(keyword.value))
        stores = (node for node in self._nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        overwritten = {node.attr for node in stores if name_of(node.value) == "args" and node not in self._fallbacks}
        overwritten &= {"lora_alpha", "use_dora"}
        keywords = (*fixed, *self._set_on_config(), *(["lora_alpha"] if self._ignores_alpha_flag() else []))
        return frozenset(flag for keyword in keywords for flag in _FLAGS.get(keyword or "", ())) | overwritten

    def _ignores_alpha_flag(self) -> bool:
        """Return whether the script declares `--lora_alpha`, and gives its first adapter the rank instead."""
        is_declared = any(isinstance(node, ast.Constant) and node.value == "--lora_alpha" for node in self._nodes)
        alphas = [name_of(keyword.value) for keyword in self._keywords if keyword.arg == "lora_alpha"]
        return is_declared and alphas[:1] == ["rank"]

    def _set_on_config(self) -> set[str]:
        """Return the settings that the script changes in a `LoraConfig` after it has built that."""
        assignments = (node for node in self._nodes if isinstance(node, ast.Assign) and node.value in self._adapters)
        configs = {name_of(target) for node in assignments for target in node.targets}
        stores = (node for node in self._nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
        return {node.attr for node in stores if name_of(node.value) in configs}

    @cached_property
    def _outside_stock_branches(self) -> list[ast.AST]:
        """The nodes that are in none of the branches in which a stock script trains more layers."""
        branches = (node for node in self._nodes if isinstance(node, ast.If))
        stock = {part for node in branches if _MORE_LAYERS.search(ast.unparse(node.test)) for part in ast.walk(node)}
        return [node for node in self._nodes if node not in stock]

    def _changes_targets(self) -> bool:
        """Return whether the script changes its list of target modules in place, or has a pattern or a sum."""
        targets = [keyword.value for keyword in self._keywords if keyword.arg == "target_modules"]
        if any(isinstance(value, ast.Constant | ast.BinOp | ast.JoinedStr) for value in targets):
            return True
        lists = set(map(name_of, targets)) - {None}
        nodes = self._outside_stock_branches
        changed = [node.value for node in nodes if isinstance(node, ast.Attribute | ast.Subscript)]
        changed += [node.target for node in nodes if isinstance(node, ast.AugAssign)]
        return any(isinstance(node, ast.Name) and node.id in lists for node in changed)

    def _rescales_adapter(self) -> bool:
        """Return whether the script rescales layers between building its adapter and its optimizer."""
        return any(name_of(node) in RESCALING for node in self._between_adapter_and_optimizer)

    @cached_property
    def _between_adapter_and_optimizer(self) -> list[ast.AST]:
        start = min((call.lineno for call in self._adapters), default=math.inf)
        end = max((call.lineno for call in self._optimizers), default=0)
        return [node for node in self._outside_stock_branches if start < getattr(node, "lineno", 0) < end]

    def is_as_stock(self) -> bool:
        """Return whether the script builds its LoRA adapter and its optimizer as diffusers' own scripts do."""
        classes = {
            node.attr for node in self._nodes if isinstance(node, ast.Attribute) and name_of(node.value) == "optim"
        }
        return (
            not self.fixed_flags()
            and "lora_alpha" not in map(name_of, self._fallbacks)
            and _OTHER_KEYWORDS.isdisjoint(keyword.arg for keyword in self._keywords)
            and not self._set_on_config()
            and not self._rescales_adapter()
            and not self._has_own_files()
            and not self._changes_targets()
            and classes <= _STOCK_OPTIMIZERS
            and not self.has_own_scheduler()
            and self._advances_scheduler_at_each_step()
            and self._has_stock_layers()
            and self.trains_what_it_saves
            and all(self._has_plain_parameters(call) for call in self._optimizers)
        )

    @cached_property
    def trains_what_it_saves(self) -> bool:
        """Whether nothing suggests that the optimizer has other parameters than the saved weights."""
        parts = [part for call in self._optimizers for given in _given(call) for part in self._expanded(given, set())]
        calls = [part for part in parts if isinstance(part, ast.Call)]
        owners = (call.func.value for call in calls if isinstance(call.func, ast.Attribute) and _lists_parameters(call))
        has_all_of_base = bool(self._adapters) and any(map(_lists_parameters, calls))
        return not (
            any(isinstance(part, ast.Compare | ast.Slice) for part in parts)
            or any(name_of(call.func) == "Parameter" for call in calls)
            or any(_BLOCKS.search(ast.unparse(owner)) or isinstance(owner, ast.Subscript) for owner in owners)
            or (has_all_of_base and "requires_grad" not in map(name_of, parts))
            or any(map(_changes_what_trains, self._between_adapter_and_optimizer))
            or self._freezes_blocks()
            or self._trains_more()
        )

    def _advances_scheduler_at_each_step(self) -> bool:
        """Return whether each call of the scheduler's `step` stands in one block with the optimizer's."""
        blocks = (block for node in self._nodes for _, block in ast.iter_fields(node) if isinstance(block, list))
        calls = ({ast.unparse(line) for line in block if isinstance(line, ast.Expr)} for block in blocks)
        return all("optimizer.step()" in block for block in calls if "lr_scheduler.step()" in block)

    def has_own_scheduler(self) -> bool:
        """Return whether the script builds one of torch's schedulers by its class."""
        calls = (name_of(node.func) or "" for node in self._nodes if isinstance(node, ast.Call))
        return any(map(_TORCH_SCHEDULER.fullmatch, calls))

    def _trains_more(self) -> bool:
        """Return whether the script adds to its optimizer, or unfreezes layers after it has built that."""
        end = max((call.lineno for call in self._optimizers), default=math.inf)
        nodes = self._outside_stock_branches
        later = (node for node in nodes if isinstance(node, ast.Call) and node.lineno > end)
        return "add_param_group" in map(name_of, nodes) or any(
            _UNFREEZING.fullmatch(ast.unparse(call)) for call in later
        )

    def _has_own_files(self) -> bool:
        """Return whether the script's save or load hook uses `torch.save` or `torch.load`."""
        nodes = self._outside_stock_branches
        hooks = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name.endswith("_model_hook"))
        in_hooks = {part for hook in hooks for part in ast.walk(hook)}.intersection(nodes)
        return any(
            ast.unparse(node.func) in ("torch.save", "torch.load") for node in in_hooks if isinstance(node, ast.Call)
        )

    def _freezes_blocks(self) -> bool:
        """Return whether the script sets `requires_grad` on some blocks of its denoiser."""
        end = max((call.lineno for call in self._optimizers), default=0)
        statements = (node for node in self._outside_stock_branches if isinstance(node, ast.Expr | ast.For))
        setting = (node for node in statements if node.lineno < end and any(map(_changes_what_trains, ast.walk(node))))
        return any(_BLOCKS.search(ast.unparse(node)) for node in setting)

    def _has_stock_layers(self) -> bool:
        """Return whether the script's lists of UNet layers are those of the stock scripts.

        Only a UNet's layers are fixed in the stock scripts. A transformer's are given by a flag.
        """
        lists = (
            {element.value for element in node.elts if isinstance(element, ast.Constant)}
            for node in self._nodes
            if isinstance(node, ast.List)
        )
        has_unet = any(name_of(node) == "UNet2DConditionModel" for node in self._nodes)
        return not has_unet or all(names - _ADDED_LAYERS == _UNET_LAYERS for names in lists if names & _UNET_LAYERS)

    def _has_plain_parameters(self, call: ast.Call) -> bool:
        """Return whether the optimizer gets each model's parameters in the model's order, and the denoiser's first."""
        given = _given(call)
        parts = [part for expression in given for part in self._expanded(expression, set())]
        variables = {part.id for part in parts if isinstance(part, ast.Name)}
        return (
            all(name_of(part.func) in _PLAIN_CALLS for part in parts if isinstance(part, ast.Call))
            and not any(isinstance(part, ast.Slice | ast.Compare) for part in parts)
            and not any(map(self._has_text_first, [*given, *(v for name in variables for v in self._values(name))]))
        )

    def _has_text_first(self, expression: ast.expr) -> bool:
        """Return whether the expression starts with a text encoder's parameters, and also has another model's."""
        calls = (part for part in self._expanded(expression, set()) if isinstance(part, ast.Call))
        is_text = ["text" in ast.unparse(call.func) for call in calls if name_of(call.func) == "parameters"]
        return not all(is_text) and is_text[0]

    def _expanded(self, node: ast.AST, seen: set[str]) -> Iterator[ast.AST]:
        """Yield the parts of an expression from left to right, with all that the script puts into its variables."""
        yield node
        if isinstance(node, ast.Name) and node.id not in seen:
            seen.add(node.id)
            for value in self._values(node.id):
                yield from self._expanded(value, seen)
        elif not isinstance(node, ast.Attribute):  # What stands before `.parameters()` is a model.
            for child in ast.iter_child_nodes(node):
                yield from self._expanded(child, seen)

    def _values(self, variable: str) -> list[ast.expr]:
        """Return what is assigned to a variable, and the calls of its methods, in the order of the source."""
        values: list[ast.expr] = []
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AugAssign):
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                if any(isinstance(target, ast.Name) and target.id == variable for target in targets):
                    values.append(node.value)
            elif isinstance(node, ast.Expr) and isinstance(call := node.value, ast.Call):
                owner = call.func.value if isinstance(call.func, ast.Attribute) else None
                if isinstance(owner, ast.Name) and owner.id == variable:
                    values.append(call)
        return sorted(values, key=lambda value: value.lineno)


def _given(optimizer: ast.Call) -> list[ast.expr]:
    """Return the expression for the parameters in a call that builds an optimizer."""
    return [*optimizer.args[:1], *(keyword.value for keyword in optimizer.keywords if keyword.arg == "params")]


def _lists_parameters(call: ast.Call) -> bool:
    return name_of(call.func) in ("parameters", "named_parameters")


def _changes_what_trains(node: ast.AST) -> bool:
    """Return whether this sets `requires_grad`."""
    is_set = isinstance(node, ast.Attribute) and node.attr == "requires_grad" and isinstance(node.ctx, ast.Store)
    return is_set or name_of(node) == "requires_grad_"


def _is_passed_on(value: ast.expr) -> bool:
    """Return whether the value is a variable or an attribute, or a tuple or a list of those."""
    parts = value.elts if isinstance(value, ast.Tuple | ast.List) else [value]
    return all(isinstance(part, ast.Name | ast.Attribute) for part in parts)
