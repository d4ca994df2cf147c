"""Two ways to score prompts on a causal network: one call each, or all as one tree."""

import collections
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from iclaudit.audit.families.language.tokens import Ask, shared_length
from iclaudit.tables.context import Floats

_TOKENS_IN_A_PASS = 384

Reads = list[tuple[int, int]]  # Classes, each with the token that it has next.


class Scored(NamedTuple):
    """Each ending's log-probability, and the likeliest token after each of its beginnings."""

    scores: Floats
    likeliest: dict[tuple[int, ...], int]


def _log_probabilities(network: Any, tokens: Sequence[int], at: list[int], **more: Any) -> Any:
    """Of the tokens that may follow each of the places `at`."""
    places = torch.tensor(at, dtype=torch.long, device=network.device)
    selects = "logits_to_keep" in inspect.signature(network.forward).parameters
    more |= {"logits_to_keep": places} if selects else {}
    logits = network(input_ids=torch.tensor([tokens], device=network.device), **more).logits[0]
    return (logits if selects else logits[places]).log_softmax(-1).cpu().numpy()


def _reads(ask: Ask) -> dict[tuple[int, ...], Reads]:
    """What to read after the stem and each beginning of a class, parents before children."""
    reads: dict[tuple[int, ...], Reads] = collections.defaultdict(list)
    for position, ending in enumerate(ask.endings):
        for count, token in enumerate(ending):
            reads[ending[:count]].append((position, token))
        if ask.reads_on:
            reads.setdefault(ending, [])
    return dict(sorted(reads.items()))


def score_plainly(network: Any, ask: Ask) -> Scored:
    scored, seen = Scored(np.zeros(len(ask.endings)), {}), {}
    for position, ending in enumerate(ask.endings):
        if (lead := ending[:-1]) not in seen:
            tokens = [*ask.stem, *lead]
            at = list(range(len(ask.stem) - 1, len(tokens)))
            seen[lead] = _log_probabilities(network, tokens, at, use_cache=False)
        scored.scores[position] = seen[lead][np.arange(len(ending)), ending].sum(dtype=np.float64)
        for count, values in enumerate(seen[lead]):
            scored.likeliest[ending[:count]] = int(values.argmax())
    return scored


class _Node(NamedTuple):
    token: int
    depth: int
    parent: int  # Its slot: the cached tokens have the first slots, and the waiting ones the rest.
    scored: Scored
    lead: tuple[int, ...] | None  # The beginning of a class that it ends; None within the stem.
    reads: Reads


class Tree:
    """Computes once what a prompt shares with the one before it, even in an earlier call.

    Edits share the rows before the first that differs, queries share the examples, and classes
    share the query. The tokens are laid out depth first. Each sees only its ancestors, and has its
    depth as its position. Between passes, only the keys and values of the current branch are kept.
    No pass holds more than `reach` tokens, cached ones included, and no prompt may.
    """

    def __init__(self, network: Any, reach: int, width: int = _TOKENS_IN_A_PASS) -> None:
        self._network, self._reach, self._width = network, reach, width
        parameters = inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._cache = transformers.DynamicCache()
        self._cached = 0
        self._waiting: list[_Node] = []
        self._branch: list[int] = []
        self._slots: list[int] = []  # Of the branch's tokens.

    def score(self, asks: Sequence[Ask]) -> list[Scored]:
        scored = [Scored(np.zeros(len(ask.endings)), {}) for ask in asks]
        for ask, own in zip(asks, scored, strict=True):
            *start, last = ask.stem
            for depth in range(shared_length(self._branch, start), len(start)):
                self._add(start[depth], depth, own, None, [])
            for lead, reads in _reads(ask).items():
                self._add(lead[-1] if lead else last, len(start) + len(lead), own, lead, reads)
        self._flush()
        return scored

    def _add(
        self, token: int, depth: int, scored: Scored, lead: tuple[int, ...] | None, reads: Reads
    ) -> None:
        del self._branch[depth:], self._slots[depth:]
        if len(self._waiting) >= min(self._width, self._reach - self._cached):
            self._flush()
        parent = self._slots[-1] if depth else -1
        self._branch.append(token)
        self._slots.append(self._cached + len(self._waiting))
        self._waiting.append(_Node(token, depth, parent, scored, lead, reads))

    def _mask(self) -> Any:
        mask = np.full((len(self._waiting), self._cached + len(self._waiting)), -np.inf, np.float32)
        for row, node in enumerate(self._waiting):
            if node.parent < self._cached:
                mask[row, : node.parent + 1] = 0
            else:
                mask[row] = mask[node.parent - self._cached]
            mask[row, self._cached + row] = 0
        return torch.from_numpy(mask)[None, None].to(self._network.device)

    def _flush(self) -> None:
        device = self._network.device
        if nodes := self._waiting:
            read = [row for row, node in enumerate(nodes) if node.lead is not None] or [0]
            following = _log_probabilities(
                self._network,
                [node.token for node in nodes],
                read,
                position_ids=torch.tensor([[node.depth for node in nodes]], device=device),
                attention_mask=self._mask(),
                use_cache=True,
                **{self._cache_argument: self._cache},
            )
            for row, values in zip(read, following, strict=True):
                node = nodes[row]
                for position, token in node.reads:
                    node.scored.scores[position] += float(values[token])
                if node.lead is not None:
                    node.scored.likeliest[node.lead] = int(values.argmax())
        kept = torch.tensor(self._slots, dtype=torch.long, device=device)
        for layer in self._cache.layers:
            if layer.keys is not None:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self._waiting, self._cached = [], len(self._slots)
        self._slots = list(range(self._cached))
