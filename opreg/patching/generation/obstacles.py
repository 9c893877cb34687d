"""What rules out a CUDA graph for a call of `generate`, as far as its settings and the model's modules show."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from packaging.version import Version
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from opreg import torch_private
from opreg.patching.generation import graph
from opreg.patching.guards import Refusal
from opreg.patching.hooks import has_replaced_forward
from opreg.sharding import is_dtensor

OLDEST_TRANSFORMERS = "5.17"  # whose loop and caches are known
_IS_TOO_OLD = Version(transformers.__version__).release < Version(OLDEST_TRANSFORMERS).release
# These hooks of transformers stay on a model, and do nothing in a decode step that asks for no extra outputs.
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")


def in_call(model: Any, input_ids: Tensor, config: Any, synced_gpus: bool) -> str | None:
    """Why this call must run the stock loop, if that shows before the prompt is read."""
    wants_layers = config.return_dict_in_generate and (config.output_attentions or config.output_hidden_states)
    reasons = {
        f"transformers is older than {OLDEST_TRANSFORMERS}": _IS_TOO_OLD,
        "it was given `disable_compile`": config.disable_compile,
        "it is another model's assistant": config.is_assistant,
        "it has an encoder": model.config.is_encoder_decoder,
        "it keeps in step with other processes": synced_gpus,
        "it returns attentions or hidden states": wants_layers,
        "it has no cache": not config.use_cache,
        "it is being traced": not torch_private.is_eager(),
        "it records gradients": torch.is_grad_enabled(),
    }
    return graph.obstacle(input_ids.device) or next((reason for reason, holds in reasons.items() if holds), None)


def checked_modules(model: nn.Module, device: torch.device) -> list[nn.Module]:
    """All of the model's modules. Raises Refusal if calling one does something that a replay would leave out."""
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks:
        raise Refusal("there is a global forward hook")
    modules = [model]
    for module in modules:  # which grows. `model.modules()` also builds every name, and takes three times as long
        modules += [child for child in module._modules.values() if child is not None]
        if reason := next(_in_module(module, device), None):
            name = next(name for name, found in model.named_modules() if found is module)
            raise Refusal(f"{name or 'the model'} {reason}")
    return modules


def _in_module(module: Any, device: torch.device) -> Iterator[str]:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        is_own = (getattr(hook, "__module__", None) or "").startswith("transformers.")
        if not (is_own and getattr(hook, "__name__", None) in _IDLE_HOOKS):
            yield "has a forward hook"
    if has_replaced_forward(module):
        yield "is offloaded or on a device map" if hasattr(module, "_hf_hook") else "has a replaced forward"
    if module._compiled_call_impl is not None or "_torchdynamo_orig_callable" in vars(module):
        yield "is compiled"
    for weight in module._parameters.values():
        if weight is not None and (weight.device != device or is_dtensor(weight)):
            yield f"has a weight that is not whole on {device}"
