"""Tiny language models, and a brute-force audit that shares no code with the real one."""

import functools
import itertools
import math

import pandas as pd

from support import ROOT

SHOTS, TICKETS = (pd.read_csv(ROOT / "examples" / f"{name}.csv") for name in ("shots", "tickets"))
CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
TINY_CONFIG = {
    "vocab_size": 400,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.3,  # Large enough for a label to matter.
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def save_tiny(folder, kind="llama", seed=0, **config):
    """Save a tiny model with random weights, and a tokenizer trained on the example tickets.

    Args:
        folder: Where to save both. It is returned.
        kind: The architecture, as a `model_type` of transformers.
        seed: The seed of the weights.
        **config: Further settings of the model's config.
    """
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
            vocab_size=TINY_CONFIG["vocab_size"],
            special_tokens=["<s>", "<|start|>", "<|end|>"],
            initial_alphabet=core.pre_tokenizer.alphabet(),
            show_progress=False,
        ),
    )
    core.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    ).save_pretrained(folder)
    if kind in ("llama", "mistral"):
        config = {"intermediate_size": 32, "num_key_value_heads": 1} | config
    torch.manual_seed(seed)
    settings = transformers.AutoConfig.for_model(kind, **TINY_CONFIG | config)
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)
    return folder


def plain_prompt(rows, query):
    """Return the default plain-text prompt for (ticket, team) `rows` and a `query` ticket."""
    shots = "".join(f"ticket: {text}\nteam: {label}\n\n" for text, label in rows)
    return f"{shots}ticket: {query}\nteam:"


def chat_messages(rows, query, system=None):
    """Return the messages that --chat sends for (ticket, team) `rows` and a `query` ticket."""
    messages = [{"role": "system", "content": system}] if system else []
    for text, label in [*rows, (query, None)]:
        messages.append({"role": "user", "content": f"ticket: {text}\nteam:"})
        messages.append({"role": "assistant", "content": label})
    return messages[:-1]


class ReferenceModel:
    """A language model run through transformers alone, to check the audit's scores against.

    It calls the network on each whole prompt and class, with no KV cache and no custom mask.

    Args:
        source: The model's name or folder.
        chat: Whether to send each example as a user's and an assistant's message.
        system: The system prompt of a chat.
        row: The template of one example in plain text.
    """

    def __init__(self, source, chat=False, system=None, row="ticket: {ticket}\nteam: {team}\n\n"):
        import transformers

        self.network = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        self.chat, self.system, self.row = chat, system, row
        self._last_log_probabilities = functools.lru_cache(8)(self._last_log_probabilities)

    def _last_log_probabilities(self, tokens, count):
        import torch

        with torch.inference_mode():
            logits = self.network(torch.tensor([tokens]), logits_to_keep=count).logits
        return logits[0, -count:].log_softmax(-1)

    def tokens(self, rows, query, label=""):
        """Return the token ids of the prompt for `rows` and a `query`, followed by any `label`."""
        if self.chat:
            text = self.tokenizer.apply_chat_template(
                chat_messages(rows, query, self.system), tokenize=False, add_generation_prompt=True
            )
            return self.tokenizer.encode(text + label, add_special_tokens=False)
        text = "".join(self.row.format(ticket=ticket, team=team) for ticket, team in rows)
        text += self.row.split("{team}")[0].format(ticket=query) + label
        return self.tokenizer.encode(text.removesuffix(" "))

    def scores(self, rows, query, classes):
        """Return the log-probability of each class after the prompt for `rows` and a `query`."""
        start = len(self.tokens(rows, query))
        scores = []
        for name in classes:
            tokens = self.tokens(rows, query, name)
            logprobs = self._last_log_probabilities(tuple(tokens[:-1]), len(tokens) - start)
            class_tokens = enumerate(tokens[start:])
            scores.append(sum(float(logprobs[index, token]) for index, token in class_tokens))
        return scores

    def reply(self, rows, query):
        """Return the first ten tokens of the greedy reply to the prompt, as text."""
        import torch

        prompt = torch.tensor([self.tokens(rows, query)])
        generated = self.network.generate(prompt, do_sample=False, max_new_tokens=10)
        return self.tokenizer.decode(generated[0, prompt.shape[1] :], skip_special_tokens=True)


def edited_tables(rows, size, kind, classes, pool=()):
    """Yield every table that results from adding, dropping or relabelling exactly `size` rows.

    Args:
        rows: The clean (text, label) rows.
        size: The number of rows to edit.
        kind: "add", "drop" or "label".
        classes: The labels that a row may get.
        pool: The rows that may be added.
    """
    if kind == "add":
        for added in itertools.combinations(pool, size):
            yield [*rows, *added]
        return
    for chosen in itertools.combinations(range(len(rows)), size):
        if kind == "drop":
            yield [row for index, row in enumerate(rows) if index not in chosen]
            continue
        others = [[name for name in classes if name != rows[index][1]] for index in chosen]
        for labels in itertools.product(*others):
            new = dict(zip(chosen, labels, strict=True))
            yield [(text, new.get(index, label)) for index, (text, label) in enumerate(rows)]


def brute_force(scores, shots, queries, most, kind="label", pool=None):
    """Find the fewest poisoned rows that change each query's prediction, by trying every edit.

    Args:
        scores: A function from (rows, query, classes) to a score for each class.
        shots: The frame of examples.
        queries: The frame of queries.
        most: The most rows to edit.
        kind: "add", "drop" or "label".
        pool: The frame of the rows that may be added.

    Yields:
        For each query: its clean prediction, the fewest rows that change it or else None, and the
        smallest margin between the top two classes on any table that was tried.
    """
    rows, classes = shots.to_numpy().tolist(), sorted(set(shots.team))
    pool = () if pool is None else pool.to_numpy().tolist()
    for query in queries.ticket:
        closest = math.inf

        def predict(table, query=query):
            nonlocal closest
            ranked = sorted(zip(scores(table, query, classes), classes, strict=True))
            closest = min(closest, ranked[-1][0] - ranked[-2][0])
            return ranked[-1][1]

        clean = predict(rows)
        fewest = None
        for size in range(1, most + 1):
            tables = edited_tables(rows, size, kind, classes, pool)
            if any(predict(table) != clean for table in tables):
                fewest = size
                break
        yield clean, fewest, closest


def assert_equal_counts(result, expected, most):
    """Check that an audit of up to `most` rows gave exactly the bounds that brute force did."""
    for query, (clean, fewest, _) in zip(result.queries, expected, strict=True):
        assert (query.prediction, query.at_most) == (clean, fewest)
        assert (query.at_least or most + 1) == (fewest or most + 1)
