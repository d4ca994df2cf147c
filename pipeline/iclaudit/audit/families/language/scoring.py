"""The log-probabilities of classes after prompts, from a causal language model.

`PrefixTreeScorer` shares the work on common prefixes. `score_without_cache` is the slow fallback
for models and prompts on which that would be wrong.
"""

import collections
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

from iclaudit.audit.families.language.tokens import TokenizedPrompt, common_prefix_length
from iclaudit.tables.context import Floats

_TOKENS_PER_PASS = 384

# The classes that pass through one position, each as its index and the id of its next token.
_NextTokens = list[tuple[int, int]]


class ClassScores(NamedTuple):
    """The log-probability of each class after one prompt, and the greedy tokens seen on the way.

    Attributes:
        log_probabilities: [classes]. Each is the sum over the tokens of a class.
        greedy_tokens: The likeliest next token after each partial class, by that part's token ids.
            The empty tuple gives the one that directly follows the prompt's prefix.
    """

    log_probabilities: Floats
    greedy_tokens: dict[tuple[int, ...], int]


def _next_token_log_probabilities(
    network: Any, tokens: Sequence[int], indices: list[int], **arguments: Any
) -> Any:
    """Run one forward pass, and return the log-softmax over the vocabulary at some positions.

    Args:
        network: A causal language model of transformers.
        tokens: The token ids of one input sequence.
        indices: The indices of the tokens whose successors are wanted.
        **arguments: Further arguments of the network's `forward`, such as a mask.

    Returns:
        A NumPy array, [indices, vocabulary].
    """
    wanted = torch.tensor(indices, dtype=torch.long, device=network.device)
    input_ids = torch.tensor([tokens], device=network.device)
    if "logits_to_keep" in inspect.signature(network.forward).parameters:
        logits = network(input_ids=input_ids, logits_to_keep=wanted, **arguments).logits[0]
    else:
        logits = network(input_ids=input_ids, **arguments).logits[0][wanted]
    return logits.log_softmax(-1).cpu().numpy()


def _class_trie(prompt: TokenizedPrompt) -> dict[tuple[int, ...], _NextTokens]:
    """Return the trie of the token sequences of a `prompt`'s classes, in depth-first order.

    Each key is the start of some class's tokens. Its value lists the classes that continue from
    there, each as its index and its next token.
    """
    trie: dict[tuple[int, ...], _NextTokens] = collections.defaultdict(list)
    for class_index, continuation in enumerate(prompt.continuations):
        for length, token in enumerate(continuation):
            trie[continuation[:length]].append((class_index, token))
        if prompt.wants_next_token:
            trie.setdefault(continuation, [])
    return dict(sorted(trie.items()))


def score_without_cache(network: Any, prompt: TokenizedPrompt) -> ClassScores:
    """Score a `prompt`'s classes by ordinary forward passes of the `network`, with no KV cache.

    Classes that differ only in their last token share a pass.
    """
    scores = ClassScores(np.zeros(len(prompt.continuations)), {})
    passes = {}
    for class_index, continuation in enumerate(prompt.continuations):
        all_but_last = continuation[:-1]
        if all_but_last not in passes:
            tokens = [*prompt.prefix, *all_but_last]
            indices = list(range(len(prompt.prefix) - 1, len(tokens)))
            passes[all_but_last] = _next_token_log_probabilities(
                network, tokens, indices, use_cache=False
            )
        distributions = passes[all_but_last]
        per_token = distributions[np.arange(len(continuation)), continuation]
        scores.log_probabilities[class_index] = per_token.sum(dtype=np.float64)
        for length, distribution in enumerate(distributions):
            scores.greedy_tokens[continuation[:length]] = int(distribution.argmax())
    return scores


class _TreeNode(NamedTuple):
    """A token in a prefix tree of prompts, queued for the next forward pass.

    Attributes:
        token: The token's id.
        depth: The token's position in its own prompt.
        parent_slot: Where the token before it lies in the attention's keys, or -1 if there is none.
            Cached tokens have the first slots, and queued tokens the rest.
        scores: The result of the token's prompt, to which the pass adds.
        class_prefix: The tokens of a class up to and including this one. It is empty for the last
            token of the prompt's prefix, and None for an earlier token, whose logits are not used.
        next_tokens: The classes whose next token is scored from this token's logits.
    """

    token: int
    depth: int
    parent_slot: int
    scores: ClassScores
    class_prefix: tuple[int, ...] | None
    next_tokens: _NextTokens


class PrefixTreeScorer:
    """A scorer of classes that packs prompts into a prefix tree, and shares one KV cache.

    What a prompt has in common with the one before it is computed once, even across calls. Edits
    share the rows before the first that differs, queries share the examples, and classes share the
    query. The tree's tokens are laid out depth first in one sequence. Each attends only to its
    ancestors and has its depth as its position id, so it gets the logits that it would get in its
    own prompt. Between passes, only the keys and values of the current branch are kept.

    Args:
        network: A causal language model that honours a 4-D attention mask and position ids.
        max_length: The most tokens in a forward pass, cached ones included. No prompt may be
            longer.
        tokens_per_pass: The most new tokens in a forward pass.
    """

    def __init__(
        self, network: Any, max_length: int, tokens_per_pass: int = _TOKENS_PER_PASS
    ) -> None:
        self._network = network
        self._max_length = max_length
        self._tokens_per_pass = tokens_per_pass
        parameters = inspect.signature(network.forward).parameters
        self._cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self._cache = transformers.DynamicCache()
        self._cached_count = 0
        self._queue: list[_TreeNode] = []
        # The path from the root to the latest token: the id and the slot of each token on it.
        self._branch_tokens: list[int] = []
        self._branch_slots: list[int] = []

    def score(self, prompts: Sequence[TokenizedPrompt]) -> list[ClassScores]:
        """Return the class log-probabilities after each of the `prompts`."""
        results = [ClassScores(np.zeros(len(prompt.continuations)), {}) for prompt in prompts]
        for prompt, scores in zip(prompts, results, strict=True):
            # The last token of the prefix is always run, since its logits are not cached.
            *shareable, last_token = prompt.prefix
            shared = common_prefix_length(self._branch_tokens, shareable)
            for depth in range(shared, len(shareable)):
                self._enqueue(shareable[depth], depth, scores, None, [])
            for class_prefix, next_tokens in _class_trie(prompt).items():
                token = class_prefix[-1] if class_prefix else last_token
                depth = len(shareable) + len(class_prefix)
                self._enqueue(token, depth, scores, class_prefix, next_tokens)
        self._flush()
        return results

    def _enqueue(
        self,
        token: int,
        depth: int,
        scores: ClassScores,
        class_prefix: tuple[int, ...] | None,
        next_tokens: _NextTokens,
    ) -> None:
        """Attach a token to the tree's current branch at a `depth`, and queue it for the network.

        A full queue is run first. The arguments are the fields of the new `_TreeNode`.
        """
        del self._branch_tokens[depth:], self._branch_slots[depth:]
        if len(self._queue) >= min(self._tokens_per_pass, self._max_length - self._cached_count):
            self._flush()
        parent_slot = self._branch_slots[-1] if depth else -1
        self._branch_tokens.append(token)
        self._branch_slots.append(self._cached_count + len(self._queue))
        self._queue.append(_TreeNode(token, depth, parent_slot, scores, class_prefix, next_tokens))

    def _attention_mask(self) -> Any:
        """Return the additive mask by which each queued token sees only itself and its ancestors.

        Its shape is [1, 1, queued tokens, cached and queued tokens].
        """
        cached, queued = self._cached_count, len(self._queue)
        mask = np.full((queued, cached + queued), -np.inf, np.float32)
        for row, node in enumerate(self._queue):
            if node.parent_slot < cached:
                # The cache holds a single branch, so all slots up to the parent's are ancestors.
                mask[row, : node.parent_slot + 1] = 0
            else:
                mask[row] = mask[node.parent_slot - cached]
            mask[row, cached + row] = 0
        return torch.from_numpy(mask)[None, None].to(self._network.device)

    def _flush(self) -> None:
        """Run the network on any queued tokens, and prune the KV cache to the current branch."""
        if self._queue:
            self._run_queue()
        # The cache's own `crop` only removes tokens from the end, and a branch's slots have gaps.
        kept = torch.tensor(self._branch_slots, dtype=torch.long, device=self._network.device)
        for layer in self._cache.layers:
            if layer.keys is not None:
                layer.keys, layer.values = layer.keys[:, :, kept], layer.values[:, :, kept]
        self._queue = []
        self._cached_count = len(self._branch_slots)
        self._branch_slots = list(range(self._cached_count))

    def _run_queue(self) -> None:
        """Run one forward pass on the queued tokens, and add its results to their class scores."""
        nodes = self._queue
        rows = [row for row, node in enumerate(nodes) if node.class_prefix is not None]
        if not rows:
            rows = [0]  # The pass only fills the cache, so one position's logits are enough.
        depths = [node.depth for node in nodes]
        distributions = _next_token_log_probabilities(
            self._network,
            [node.token for node in nodes],
            rows,
            position_ids=torch.tensor([depths], device=self._network.device),
            attention_mask=self._attention_mask(),
            use_cache=True,
            **{self._cache_argument: self._cache},
        )
        for row, distribution in zip(rows, distributions, strict=True):
            node = nodes[row]
            for class_index, token in node.next_tokens:
                node.scores.log_probabilities[class_index] += float(distribution[token])
            if node.class_prefix is not None:
                node.scores.greedy_tokens[node.class_prefix] = int(distribution.argmax())
