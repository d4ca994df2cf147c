"""Tiny language models, and a brute force that shares no code with the adapters."""

import functools
import itertools
import math

import pandas as pd

from support import ROOT

SHOTS, TICKETS = (pd.read_csv(ROOT / "examples" / f"{name}.csv") for name in ("shots", "tickets"))
CHAT = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": 400,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # Large enough for a label to matter.
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def save_tiny(folder, kind="llama", seed=0, **config):
    """Random weights, and a tokenizer that has learned the example's words."""
    import tokenizers
    import torch
    import transformers

    torch.set_num_threads(1)
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.train_from_iterator(
        [
            plain_prompt(table.to_numpy().tolist(), "very good very bad")
            for table in (SHOTS, TICKETS)
        ],
        tokenizers.trainers.BpeTrainer(
            vocab_size=SIZES["vocab_size"],
            special_tokens=["<s>", "<|start|>", "<|end|>"],
            initial_alphabet=core.pre_tokenizer.alphabet(),
            show_progress=False,
        ),
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|end|>", chat_template=CHAT
    ).save_pretrained(folder)
    if kind in ("llama", "mistral"):
        config = {"intermediate_size": 32, "num_key_value_heads": 1} | config
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model(kind, **SIZES | config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return folder


def plain_prompt(rows, query):
    shots = "".join(f"ticket: {text}\nteam: {label}\n\n" for text, label in rows)
    return f"{shots}ticket: {query}\nteam:"


def chat_messages(rows, query, system=None):
    messages = [{"role": "system", "content": system}] if system else []
    for text, label in [*rows, (query, None)]:
        messages.append({"role": "user", "content": f"ticket: {text}\nteam:"})
        messages.append({"role": "assistant", "content": label})
    return messages[:-1]


class Plain:
    """Calls the network on each whole prompt and class, with no cache and no mask."""

    def __init__(self, source, chat=False, system=None, row="ticket: {ticket}\nteam: {team}\n\n"):
        import transformers

        self.network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.chat, self.system, self.row = chat, system, row
        self._following = functools.lru_cache(8)(self._following)

    def _following(self, tokens, count):
        import torch

        with torch.inference_mode():
            logits = self.network(torch.tensor([tokens]), logits_to_keep=count).logits
        return logits[0, -count:].log_softmax(-1)

    def tokens(self, rows, query, answer=""):
        if self.chat:
            text = self.tokenizer.apply_chat_template(
                chat_messages(rows, query, self.system), tokenize=False, add_generation_prompt=True
            )
            return self.tokenizer.encode(text + answer, add_special_tokens=False)
        text = "".join(self.row.format(ticket=ticket, team=team) for ticket, team in rows)
        text += self.row.split("{team}")[0].format(ticket=query) + answer
        return self.tokenizer.encode(text.removesuffix(" "))

    def scores(self, rows, query, classes):
        start, found = len(self.tokens(rows, query)), []
        for name in classes:
            tokens = self.tokens(rows, query, name)
            following = self._following(tuple(tokens[:-1]), len(tokens) - start)
            found.append(sum(float(following[at, t]) for at, t in enumerate(tokens[start:])))
        return found

    def reply(self, rows, query):
        import torch

        given = torch.tensor([self.tokens(rows, query)])
        said = self.network.generate(given, do_sample=False, max_new_tokens=10)[0, given.shape[1] :]
        return self.tokenizer.decode(said, skip_special_tokens=True)


def edited(rows, size, kind, classes, pool=()):
    """Every table that an edit of `size` rows can make."""
    for chosen in itertools.combinations(range(len(pool if kind == "add" else rows)), size):
        if kind == "add":
            yield [*rows, *(pool[at] for at in chosen)]
        elif kind == "drop":
            yield [row for at, row in enumerate(rows) if at not in chosen]
        else:
            others = [[name for name in classes if name != rows[at][1]] for at in chosen]
            for labels in itertools.product(*others):
                new = dict(zip(chosen, labels, strict=True))
                yield [(text, new.get(at, label)) for at, (text, label) in enumerate(rows)]


def brute_force(scores, shots, queries, most, kind="label", pool=None):
    """For each query: its answer, the fewest rows that change it, and the closest call met."""
    rows, classes = shots.to_numpy().tolist(), sorted(set(shots.team))
    pool = () if pool is None else pool.to_numpy().tolist()
    for query in queries.ticket:
        closest = math.inf

        def answer(table, query=query):
            nonlocal closest
            ranked = sorted(zip(scores(table, query, classes), classes, strict=True))
            closest = min(closest, ranked[-1][0] - ranked[-2][0])
            return ranked[-1][1]

        clean = answer(rows)
        working = (
            size
            for size in range(1, most + 1)
            if any(answer(table) != clean for table in edited(rows, size, kind, classes, pool))
        )
        yield clean, next(working, None), closest


def assert_equal_counts(result, expected, most):
    for query, (clean, fewest, _) in zip(result.queries, expected, strict=True):
        assert (query.prediction, query.at_most) == (clean, fewest)
        assert (query.at_least or most + 1) == (fewest or most + 1)
