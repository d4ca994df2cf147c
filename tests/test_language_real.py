"""A real model against brute force, and through a real llama.cpp server on loopback."""

import json
import os
import shutil
import subprocess
import urllib.request

import pytest

from iclaudit import audit_table
from language_models import SHOTS, TICKETS, Plain, assert_equal_counts, brute_force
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
    result = audit_table(shots, "team", model=f"hf:{MODEL}", queries=queries, max_rows=most)
    assert_equal_counts(result, brute_force(plain.scores, shots, queries, most), most)


def write_gguf(plain, path):
    """The same float32 weights, in llama.cpp's format."""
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
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.fixture(scope="module")
def llama(request, tmp_path_factory):
    if not (program := shutil.which(os.environ.get("LLAMA_SERVER", "llama-server"))):
        pytest.skip("Needs llama.cpp: put llama-server on the PATH, or name it in LLAMA_SERVER.")
    path, port = tmp_path_factory.mktemp("llama") / "model.gguf", free_port()
    write_gguf(request.getfixturevalue("plain"), path)
    flags = f"--host 127.0.0.1 --port {port} --threads 1 --ctx-size 1024 --parallel 1 --offline"
    with subprocess.Popen([program, "--model", path, *flags.split()]) as process:

        def is_ready():
            assert process.poll() is None
            try:
                return urllib.request.urlopen(f"http://127.0.0.1:{port}/health").status == 200
            except OSError:
                return False

        try:
            wait_until(is_ready)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()
            path.unlink()


@pytest.mark.parametrize(
    ("shots", "options"),
    [(ALIKE, {"max_rows": 2}), (SHOTS[:3], {"chat": True, "system": "Sort.", "max_rows": 1})],
    ids=["text", "chat"],
)
def test_llama_cpp_gives_the_same_counts(llama, shots, options):
    options = options | {"queries": TICKETS[:2]}
    local = audit_table(shots, "team", model=f"hf:{MODEL}", **options)
    served = audit_table(shots, "team", model="openai:m", base_url=llama, cache="none", **options)
    ours, theirs = (
        [(query.prediction, query.at_least, query.at_most) for query in result.queries]
        for result in (local, served)
    )
    assert theirs == ours, served.notes
