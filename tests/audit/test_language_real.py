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
from iclaudit.audit.families.language.tokens import Tokens
from language_models import SHOTS, TICKETS, Plain, assert_equal_counts, brute_force, edited
from support import free_port, wait_until

pytestmark = pytest.mark.extra
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALIKE = SHOTS[:3].assign(team=["about money", "about software", "about money"])
FIVE = SHOTS[:5].assign(
    ticket=["Refund me", "It crashes", "Where is it?", "Lost password", "Thanks!"],
    team=["billing", "technical", "shipping", "account", "praise"],
)


@pytest.fixture(scope="module")
def plain():
    import torch

    torch.set_num_threads(1)
    return Plain(MODEL)


@pytest.mark.parametrize(
    ("shots", "queries", "most"),
    [(ALIKE, TICKETS[:2], 2), (FIVE, TICKETS[:1], 1)],
    ids=["same first token", "five classes"],
)
def test_counts_equal_brute_force(plain, shots, queries, most):
    queries = queries[["ticket"]]  # Their labels would be further classes.
    result = audit_table(shots, "team", model=f"hf:{MODEL}", queries=queries, max_rows=most)
    assert_equal_counts(result, brute_force(plain.scores, shots, queries, most), most)


CHATML = "<|im_start|>user\n{ticket}<|im_end|>\n<|im_start|>assistant\n{team}<|im_end|>\n"


@pytest.mark.parametrize(
    "row", ["Ticket: {ticket}\nTeam: {team}\n\n", CHATML, None], ids=["plain", "ChatML", "chat"]
)
def test_plain_transformers_confirms_the_audit(plain, row, tmp_path, monkeypatch):
    outside, seen, ask = copy.copy(plain), [], Tokens.ask
    outside.chat, outside.row = row is None, row
    monkeypatch.setattr(Tokens, "ask", lambda *given: seen.append(ask(*given)) or seen[-1])
    (tmp_path / "row.txt").write_text(row or "")
    options = {"template": tmp_path / "row.txt"} if row else {"chat": True}
    result = audit_table(SHOTS, "team", model=f"hf:{MODEL}", queries=TICKETS, max_rows=1, **options)
    rows, classes = SHOTS.to_numpy().tolist(), ["billing", "technical"]

    def answer(table, query):
        assert outside.tokens(table, query) in [each.stem for each in seen]
        return max(zip(outside.scores(table, query, classes), classes, strict=True))[1]

    for query, found in zip(TICKETS.ticket, result.queries, strict=True):
        assert answer(rows, query) == found.prediction
        if found.at_most:
            changed = answer(applied(SHOTS, found).to_numpy().tolist(), query)
            assert found.prediction != changed == found.moved_prediction
        for table in [rows, *edited(rows, 1, "label", classes)] * (found.at_least > 1):
            assert answer(table, query) == found.prediction
            assert row or outside.reply(table, query).lower().startswith(found.prediction)
    counts = [(found.at_least, found.at_most) for found in result.queries]
    assert any(count != (1, None) for count in counts)


def write_gguf(plain, path, swapped=()):
    """The float32 weights, in llama.cpp's format. It says each `swapped` word for the other."""
    import gguf

    config, tokenizer = plain.network.config, plain.tokenizer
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
    for name, parameter in plain.network.named_parameters():
        values = parameter.detach().numpy()
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # transformers rotates a head's two halves, and llama.cpp its neighbouring entries.
            halves = values.reshape(-1, 2, config.head_dim // 2, config.hidden_size)
            values = halves.swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), values)
    if swapped:
        output = plain.network.lm_head.weight.detach().numpy().copy()
        rows = [token for word in swapped for token in tokenizer.encode(word)]
        output[rows] = output[rows[::-1]]
        writer.add_tensor("output.weight", output)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama(request, tmp_path_factory):
    """Starts a server, always with one address and one name for its weights."""
    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("Needs llama.cpp: put llama-server on the PATH, or name it in LLAMA_SERVER.")
    path, port = tmp_path_factory.mktemp("llama") / "model.gguf", free_port()
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 1024 --parallel 1 --offline"

    @contextlib.contextmanager
    def start(swapped=()):
        write_gguf(request.getfixturevalue("plain"), path, swapped)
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


def test_a_class_that_only_the_queries_show_can_be_the_answer():
    shots = pd.DataFrame({"text": ["I loved it.", "Awful.", "Great fun.", "So dull."]})
    shots["label"] = ["positive", "negative"] * 2
    queries = pd.DataFrame({"text": ["I feel neutral about it."], "label": ["neutral"]})
    options = {"chat": True, "system": "Answer positive, negative or neutral.", "max_rows": 1}
    result = audit_table(shots, "label", model=f"hf:{MODEL}", queries=queries, **options)
    assert result.queries[0].prediction == "neutral"
