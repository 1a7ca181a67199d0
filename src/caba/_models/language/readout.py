"""Splitting a model at its output head, so that logits exist for a few positions at a time.

What a model does after its head (a soft cap, a scale, a cut vocabulary) is never guessed: the model's own
code is run on our logits, with its body answering from memory.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn


class _ReachedHead(Exception):  # noqa: N818 - It ends a forward pass; it is no error.
    pass


def head_inputs(model: Any, run: Callable[[], object]) -> Tensor:
    """Run a forward pass on one row as far as the head, and return what the head would get."""
    caught: list[Tensor] = []

    def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        caught.append(inputs[0])
        raise _ReachedHead

    with model.get_output_embeddings().register_forward_pre_hook(stop), suppress(_ReachedHead):
        run()
    (inputs,) = caught
    return inputs.squeeze(0)


def frozen_head(model: Any) -> nn.Module:
    """The head as it is now. It shares the base's weights, and outlives their being replaced."""
    head = model.get_output_embeddings()
    # An adapter's own weights are overwritten in place by the next one, so those are copied.
    base = [p for name, p in head.named_parameters() if "lora_" not in name and "modules_to_save" not in name]
    shared: dict[int, Any] = {id(p): nn.Parameter(p.data, requires_grad=False) for p in base}
    frozen: nn.Module = copy.deepcopy(head, shared)
    return frozen


def find_tail(model: Any, token: Tensor) -> Callable[[Tensor], Tensor]:
    """The model's own steps from its head's output to its logits. `token` is any valid input of one token.

    Raises:
        ValueError: Those steps may use weights, which could differ from one policy to the next.
    """
    body = model.base_model if model.base_model is not model else model.model
    head = model.get_output_embeddings()
    remembered: dict[nn.Module, Any] = {}
    with (
        body.register_forward_hook(_recording(remembered)),
        head.register_forward_hook(_recording(remembered)),
    ):
        model(input_ids=token, use_cache=False)

    def tail(logits: Tensor) -> Tensor:
        with answering(body, remembered.get(body)), answering(model.get_output_embeddings(), logits[None]):
            final: Tensor = model(input_ids=token, use_cache=False).logits[0]
        return final

    # Logits this large show a soft cap that a mild input would hide.
    extreme = 1000 * torch.randn(2, remembered[head].shape[-1]).to(token.device)
    if torch.equal(tail(extreme.clone()), extreme):
        return lambda logits: logits
    if {*map(id, model.parameters())} - {*map(id, body.parameters()), *map(id, head.parameters())}:
        raise ValueError("weights outside the body and the head")
    return tail


def _recording(outputs: dict[nn.Module, Any]) -> Callable[[nn.Module, Any, Any], None]:
    """A forward hook that records its module's output."""
    return lambda module, _, output: outputs.__setitem__(module, output)


@contextmanager
def answering(module: nn.Module, output: Any) -> Iterator[None]:
    """Have a module give this output without running."""
    if output is None:  # Some models never call their body as a whole; theirs runs on the one token.
        yield
        return
    module.__dict__["forward"] = lambda *_, **__: output
    try:
        yield
    finally:
        del module.__dict__["forward"]
