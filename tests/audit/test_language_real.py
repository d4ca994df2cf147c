"""A real model against brute force, and through a real llama.cpp server on loopback."""

import contextlib
import copy
import json
import os
import shutil
import subprocess
import urllib.request

import pandas as pd
import pytest

from brute_force import applied
from iclaudit import audit_table
from iclaudit.audit.families.common.openai_client import OpenAIClient
from iclaudit.audit.families.language.tokens import PromptTokenizer
from language_models import (
    SHOTS,
    TICKETS,
    ReferenceModel,
    assert_equal_counts,
    brute_force,
    edited_tables,
)
from support import free_port, wait_until

pytestmark = pytest.mark.extra
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAME_FIRST_TOKEN = SHOTS[:3].assign(team=["about money", "about software", "about money"])
FIVE_CLASSES = SHOTS[:5].assign(
    ticket=["Refund me", "It crashes", "Where is it?", "Lost password", "Thanks!"],
    team=["billing", "technical", "shipping", "account", "praise"],
)


@pytest.fixture(scope="module")
def reference():
    import torch

    torch.set_num_threads(1)
    return ReferenceModel(MODEL)


@pytest.mark.parametrize(
    ("shots", "queries", "most"),
    [(SAME_FIRST_TOKEN, TICKETS[:2], 2), (FIVE_CLASSES, TICKETS[:1], 1)],
    ids=["same first token", "five classes"],
)
def test_counts_equal_brute_force(reference, shots, queries, most):
    queries = queries[["ticket"]]  # Their labels would be further classes.
    result = audit_table(shots, "team", model=f"hf:{MODEL}", queries=queries, max_rows=most)
    assert_equal_counts(result, brute_force(reference.scores, shots, queries, most), most)


CHATML = "<|im_start|>user\n{ticket}<|im_end|>\n<|im_start|>assistant\n{team}<|im_end|>\n"


@pytest.mark.parametrize(
    "row", ["Ticket: {ticket}\nTeam: {team}\n\n", CHATML, None], ids=["plain", "ChatML", "chat"]
)
def test_plain_transformers_confirms_the_audit(reference, row, tmp_path, monkeypatch):
    reference = copy.copy(reference)
    reference.chat, reference.row = row is None, row
    encode = PromptTokenizer.encode_with_classes
    seen = []

    def encode_and_record(*arguments):
        seen.append(encode(*arguments))
        return seen[-1]

    monkeypatch.setattr(PromptTokenizer, "encode_with_classes", encode_and_record)
    (tmp_path / "row.txt").write_text(row or "")
    options = {"template": tmp_path / "row.txt"} if row else {"chat": True}
    result = audit_table(SHOTS, "team", model=f"hf:{MODEL}", queries=TICKETS, max_rows=1, **options)
    rows, classes = SHOTS.to_numpy().tolist(), ["billing", "technical"]

    def predict(table, query):
        assert reference.tokens(table, query) in [each.prefix for each in seen]
        return max(zip(reference.scores(table, query, classes), classes, strict=True))[1]

    for query, found in zip(TICKETS.ticket, result.queries, strict=True):
        assert predict(rows, query) == found.prediction
        if found.at_most:
            changed = predict(applied(SHOTS, found).to_numpy().tolist(), query)
            assert found.prediction != changed == found.moved_prediction
        if found.at_least <= 1:
            continue
        for table in [rows, *edited_tables(rows, 1, "label", classes)]:
            assert predict(table, query) == found.prediction
            if reference.chat:
                assert reference.reply(table, query).lower().startswith(found.prediction)
    counts = [(found.at_least, found.at_most) for found in result.queries]
    assert any(count != (1, None) for count in counts)


def write_gguf(reference, path, swapped=()):
    """Write the `reference` model's float32 weights to a `path` in llama.cpp's GGUF format.

    If two words are `swapped`, the written model says each one in place of the other.
    """
    import gguf

    config, tokenizer = reference.network.config, reference.tokenizer
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    numbers, kinds = range(config.vocab_size), gguf.TokenType
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(numbers))
    special = tokenizer.added_tokens_decoder
    writer.add_token_types([kinds.CONTROL if n in special else kinds.NORMAL for n in numbers])
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, parameter in reference.network.named_parameters():
        values = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring entries.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    if swapped:
        output = reference.network.lm_head.weight.detach().numpy().copy()
        rows = [token for word in swapped for token in tokenizer.encode(word)]
        output[rows] = output[rows[::-1]]
        writer.add_tensor("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama(request, tmp_path_factory):
    """A context manager that runs a llama.cpp server, and yields the audit's options for it.

    The address and the name of the weights are the same each time, as if the server had restarted.
    """
    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("Needs llama.cpp: put llama-server on the PATH, or name it in LLAMA_SERVER.")
    path, port = tmp_path_factory.mktemp("llama") / "model.gguf", free_port()
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 1024 --parallel 1 --offline"

    @contextlib.contextmanager
    def start(swapped=()):
        write_gguf(request.getfixturevalue("reference"), path, swapped)
        with subprocess.Popen([program, "--model", path, *flags.split()]) as process:

            def is_ready():
                assert process.poll() is None
                try:
                    return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
                except OSError:
                    return False

            try:
                wait_until(is_ready)
                yield {"model": "openai:m", "base_url": f"http://127.0.0.1:{port}/v1"}
            finally:
                process.kill()
                path.unlink()

    return start


def counts(result):
    """Return the prediction and both bounds for each query of an audit's `result`."""
    return [(query.prediction, query.at_least, query.at_most) for query in result.queries]


@pytest.mark.parametrize("options", [{}, {"chat": True, "system": "Sort."}], ids=["text", "chat"])
def test_llama_cpp_gives_the_same_counts(llama, options):
    options = options | {"queries": TICKETS[:2], "max_rows": 1}
    local = audit_table(SHOTS[:4], "team", model=f"hf:{MODEL}", **options)
    with llama() as server:
        served = audit_table(SHOTS[:4], "team", cache="none", **server, **options)
    assert counts(served) == counts(local), served.notes


def test_llama_cpp_with_other_weights_is_audited_afresh(llama, tmp_path, monkeypatch):
    sent, send = [], OpenAIClient.send

    def audit(server, cache, stop_after=None):
        def counted(client, request, parse):
            if len(sent) == stop_after:
                raise KeyboardInterrupt
            sent.append(request)
            return send(client, request, parse)

        sent.clear()
        monkeypatch.setattr(OpenAIClient, "send", counted)
        options = {"queries": TICKETS[:2], "max_rows": 1, "parallel": 1, "cache": cache}
        with contextlib.suppress(KeyboardInterrupt):
            return counts(audit_table(SHOTS[:4], "team", **server, **options))

    with llama() as server:
        old, whole = audit(server, "none"), len(sent)
        audit(server, tmp_path / "finished", stop_after=30)
        shutil.copytree(tmp_path / "finished", tmp_path / "stopped")
        assert audit(server, tmp_path / "finished") == old
        assert 30 + len(sent) - whole <= 1 + 2 * len(old)
    with llama(swapped=[" billing", " technical"]) as server:
        new = audit(server, "none")
        assert new != old
        assert audit(server, tmp_path / "finished") == new
        assert audit(server, tmp_path / "stopped") == new


def test_a_class_that_only_the_queries_show_can_be_predicted():
    shots = pd.DataFrame({"text": ["I loved it.", "Awful.", "Great fun.", "So dull."]})
    shots["label"] = ["positive", "negative"] * 2
    queries = pd.DataFrame({"text": ["I feel neutral about it."], "label": ["neutral"]})
    options = {"chat": True, "system": "Answer positive, negative or neutral.", "max_rows": 1}
    result = audit_table(shots, "label", model=f"hf:{MODEL}", queries=queries, **options)
    assert result.queries[0].prediction == "neutral"
