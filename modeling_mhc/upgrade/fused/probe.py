"""Checks that each adapter computes what its stock class does. Another Transformers may have changed that class.

A miniature of a module has its settings, small connections and norms of the stock classes, and made-up sublayers. It
runs as it is and fused, and both must agree in their results, their gradients and what their sublayers were given.
"""

import copy
import inspect
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ...hf_compat import use_eager_attention, with_cache_argument
from ..layer_checks import refused_unless_same
from .adapter import Family, LayerAdapter, fuse_parts

_PLAIN = (bool, int, float, str, type(None))
_IGNORED_ATTRIBUTES = {"layer_idx", "training", "gradient_checkpointing"}


def check_adapters(found: Iterable[tuple[Any, type, Family]]) -> None:
    """Takes modules with their stock classes and families, and probes one of each kind."""
    kinds = {(stock, *_settings(module).items(), *module._modules): (module, stock, f) for module, stock, f in found}
    for module, stock, family in kinds.values():
        with refused_unless_same(stock), torch.inference_mode(False), torch.enable_grad():
            for inputs in family.adapters[stock].made_up_inputs(module):
                _compare(_miniature(module, stock, family), family, inputs)


def _settings(module: nn.Module) -> dict[str, Any]:
    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    return {
        name: value for name, value in public.items() if isinstance(value, _PLAIN) and name not in _IGNORED_ATTRIBUTES
    }


class _Sublayer(nn.Module):
    """Records its calls. No two sublayers are the same function, and each depends on all the tensors it is given."""

    def __init__(self, phase: int, results: int | None) -> None:
        super().__init__()
        self.phase, self.results = phase, results
        self.calls: list[Any] = []

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        # Ignore keywords that are None, since DeepSeek-V4's layer in Transformers 5.17 omits them.
        given = {name: kwargs[name] for name in sorted(kwargs) if kwargs[name] is not None}
        self.calls.append((hidden_states, args, given))
        others = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        output = torch.sin(sum(others, hidden_states) + self.phase)
        return output if self.results is None else (output, "second", "third")[: self.results]


def _miniature(module: nn.Module, stock: Any, family: Family) -> nn.Module:
    with torch.device("meta"):  # On the meta device, initialisation does not advance the RNG.
        small = _small_module(module, stock, family)
    generator = torch.Generator().manual_seed(0)
    small.load_state_dict(
        {name: _made_up(each.shape, generator) for name, each in small.state_dict().items()}, assign=True
    )
    for index, part in enumerate(small.modules()):
        if hasattr(part, "variance_epsilon"):
            vars(part)["variance_epsilon"] = 0.1 + index / 50
    return small


def _small_module(module: Any, stock: Any, family: Family) -> nn.Module:
    adapter = family.adapters[stock]
    config = SimpleNamespace(**adapter.small_config)
    use_eager_attention(config)
    if not issubclass(adapter, LayerAdapter):
        connection: nn.Module = stock(config, *adapter.small_arguments(module))
        return connection

    layer: nn.Module = object.__new__(stock)
    nn.Module.__init__(layer)
    vars(layer).update(_settings(module))
    for index, (name, child) in enumerate(module.named_children()):
        if name in adapter.connections:
            inner, its_class = next((m, c) for m in child.modules() for c in family.adapters if isinstance(m, c))
            layer.add_module(name, _small_module(inner, its_class, family))
        elif name.endswith("layernorm"):
            layer.add_module(name, family.norm_class(config.hidden_size))
        else:
            layer.add_module(name, _Sublayer(index, adapter.count_results(module, name)))
    return layer


def _compare(small: Any, family: Family, inputs: dict[str, Any]) -> None:
    """Compares the two modules. Each argument that does not decide the result is passed as its name, to trace it."""
    parameters = list(inspect.signature(small.forward).parameters.values())
    named = {each.name: each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD} | inputs
    others = {"other": "other"} if parameters[-1].kind == inspect.Parameter.VAR_KEYWORD else {}
    for by_position in (0, len(named)):
        fused = copy.deepcopy(small)
        fuse_parts(fused, family, "reference")
        expected, actual = (_trace(each, named | others, by_position) for each in (copy.deepcopy(small), fused))

        (expected_leaves, expected_form), (leaves, form) = pytree.tree_flatten(expected), pytree.tree_flatten(actual)
        if form != expected_form:
            raise AssertionError(f"Its results and calls have the form {expected_form}, and ours {form}.")
        for ours, theirs in zip(leaves, expected_leaves, strict=True):
            if isinstance(theirs, Tensor):
                torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)
            elif ours != theirs:
                raise AssertionError(f"It passed on {theirs!r} where ours passed on {ours!r}.")


def _trace(small: Any, arguments: dict[str, Any], by_position: int) -> Any:
    """Returns the module's result, its sublayers' calls, and the gradients of its inputs and weights."""
    generator = torch.Generator().manual_seed(1)
    tensors = {
        name: _made_up(shape, generator).requires_grad_() for name, shape in arguments.items() if type(shape) is tuple
    }
    given = list((arguments | tensors).items())
    args, kwargs = [value for _, value in given[:by_position]], dict(given[by_position:])
    # Bypass `forward`, which falls back to the stock code if there is a global hook.
    if hasattr(small, "fused_forward"):
        result = small.fused_forward(*args, **with_cache_argument(kwargs))
    else:
        result = small.forward(*args, **kwargs)

    outputs = [each for each in pytree.tree_leaves(result) if isinstance(each, Tensor)]
    upstream = [_made_up(each.shape, generator) for each in outputs]
    leaves = [*tensors.values(), *small.parameters()]
    gradients = torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)
    return result, [part.calls for part in small.children() if isinstance(part, _Sublayer)], gradients


def _made_up(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32)
