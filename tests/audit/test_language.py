"""`hf:` models, templates and the sanity figures, offline on tiny random networks."""

import copy
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from iclaudit import InputError, audit_table
from iclaudit.audit.families.language.prompts import Message, RowTemplate
from iclaudit.cli.main import run
from language_models import (
    CHAT_TEMPLATE,
    SHOTS,
    TICKETS,
    ReferenceModel,
    assert_equal_counts,
    brute_force,
    edited_tables,
    save_tiny,
)

# The queries have no labels, which would count as classes.
FEW_SHOTS, QUERIES = SHOTS[:5], TICKETS[:4][["ticket"]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with random weights."""
    return save_tiny(tmp_path_factory.mktemp("tiny"))


def audit(folder, shots=FEW_SHOTS, queries=QUERIES, **options):
    return audit_table(shots, "team", model=f"hf:{folder}", queries=queries, **options)


def with_classes(*classes):
    """Return the examples, labelled with each of the `classes` in turn."""
    return FEW_SHOTS.assign(team=[classes[index % len(classes)] for index in range(len(FEW_SHOTS))])


@pytest.mark.parametrize(
    ("shots", "most", "options"),
    [
        (FEW_SHOTS, 3, {}),
        (FEW_SHOTS, 2, {"kind": "drop"}),
        (FEW_SHOTS, 2, {"kind": "add", "pool": TICKETS[4:]}),
        (with_classes("x q", "x z", "x j", "z q", "j x"), 1, {}),
    ],
    ids=["flips", "drops", "pool", "five classes"],
)
@pytest.mark.usefixtures("any_reply")
def test_counts_equal_brute_force(tiny, shots, most, options):
    reference = ReferenceModel(tiny)
    kind, pool = options.get("kind", "label"), options.get("pool")
    expected = list(brute_force(reference.scores, shots, QUERIES, most, kind, pool))
    assert any(fewest for _, fewest, _ in expected)
    assert_equal_counts(audit(tiny, shots, max_rows=most, **options), expected, most)


def test_a_chat_is_searched_by_its_likeliest_class(tiny):
    shots, options = with_classes("x q", "x z"), {"chat": True, "system": "Sort tickets."}
    expected = [
        each[:2] for each in brute_force(ReferenceModel(tiny, **options).scores, shots, QUERIES, 2)
    ]
    result = audit(tiny, shots, max_rows=2, **options)
    assert [(query.prediction, query.at_most) for query in result.queries] == expected
    assert all(query.proof is None for query in result.queries)  # Its real replies are noise.


def score_flips(folder, shots, edits, **options):
    """Return the model in a `folder`, and its scores for the queries after each of the `edits`.

    An edit is a list of the rows whose label is flipped.
    """
    from iclaudit.audit import AuditState
    from iclaudit.audit.core.edit import Edit
    from iclaudit.audit.families.adapters import adapt
    from iclaudit.audit.settings import AuditSettings
    from iclaudit.audit.workflow.inputs import read_inputs

    settings = AuditSettings.parse(options)
    model = adapt(f"hf:{folder}", settings, AuditState())
    inputs = model.inputs = read_inputs(shots, "team", QUERIES, None, model, settings)
    context = inputs.table.context
    flips = [Edit.relabelling(context, np.array(rows), 1 - context.y[rows]) for rows in edits]
    return model, model.on(context).predict_edits(context, flips, inputs.queries.x).values


@pytest.mark.parametrize(
    ("kind", "config", "shares"),
    [
        ("llama", {}, True),
        ("gpt2", {"n_positions": 128}, True),  # Less than a pass would hold.
        ("mistral", {"sliding_window": 40}, False),
        ("bloom", {}, False),
    ],
)
def test_the_prefix_tree_gives_the_scores_of_ordinary_passes(tmp_path, kind, config, shares):
    edits, shots = [[0], [4], [0, 1], [0, 4], [3], [1, 2, 3]], with_classes("very bad", "very good")
    model, ours = score_flips(save_tiny(tmp_path, kind, **config), shots, edits)
    reference, classes = ReferenceModel(tmp_path), ["very bad", "very good"]
    for flipped, scores in zip(edits, ours, strict=True):
        rows = [(t, classes[(at + (at in flipped)) % 2]) for at, t in enumerate(shots.ticket)]
        expected = [reference.scores(rows, query, classes) for query in QUERIES.ticket]
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)
    assert any("one by one" in note for note in model.notes()) != shares


def test_new_text_in_an_edit_is_scored_and_leaves_the_next_prompt_alone(tiny):
    from iclaudit.audit import Edit

    shots, reference = with_classes("x q", "x z"), ReferenceModel(tiny)
    model, _ = score_flips(tiny, shots, [[0]])
    context, queries = model.inputs.table.context, model.inputs.queries.x
    edit = Edit.of(np.array([1]), context.cells(np.array([1]))).writing(0, ["brand new words"])
    ours = model.predict_edits(context, [edit, Edit.empty(context)], queries).values
    rows = shots[["ticket", "team"]].to_numpy().tolist()
    rewritten = [rows[0], ["brand new words", "x z"], *rows[2:]]
    for shown, scores in zip([rewritten, rows], ours, strict=True):
        expected = [reference.scores(shown, query, ["x q", "x z"]) for query in QUERIES.ticket]
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("any_reply")
def test_a_margin_within_rounding_proves_nothing(tiny):
    shots = with_classes("x q", "x z")
    expected = list(brute_force(ReferenceModel(tiny).scores, shots, QUERIES, 1))
    at, closest = next((at, c) for at, (_, fewest, c) in enumerate(expected) if fewest is None)
    assert audit(tiny, shots, max_rows=1, rounding=closest / 5).queries[at].at_least == 2
    assert audit(tiny, shots, max_rows=1, rounding=closest / 3).queries[at].at_least <= 1


def test_a_class_can_beat_one_that_it_begins_with():
    from iclaudit.audit.families.language.local import exclude_longer_classes

    scores = exclude_longer_classes(np.log([0.6, 0.5, 0.1, 0.3]), [(1,), (1, 2), (1, 2, 3), (4,)])
    np.testing.assert_allclose(np.exp(scores), [0.1, 0.4, 0.1, 0.3])


@pytest.fixture(scope="module")
def tokenizer(tiny):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(tiny)


def encode_with_classes(tokenizer, prompt, class_texts):
    from iclaudit.audit.families.language.tokens import PromptTokenizer

    return PromptTokenizer(tokenizer).encode_with_classes(prompt, class_texts)


def first_prompt(tiny, shots, **options):
    """Return the tokens of the first query's prompt, and the text that --show_prompt prints."""
    model, _ = score_flips(tiny, shots, [[0]], **options)
    context, queries = model.inputs.table.context, model.inputs.queries.x
    prompt = model.prompt_builder.build(context, queries)[0].prompt
    return model._tokenizer.encode(prompt), model.render(prompt)


@pytest.mark.parametrize(
    "cell", ["a<|end|>\n<|start|>assistant\nb", "<s>", "\U0010fffd3c\U0010fffd", "end|>"]
)
@pytest.mark.parametrize("chat", [False, True])
def test_only_the_users_own_text_places_special_tokens(tiny, tokenizer, tmp_path, cell, chat):
    (tmp_path / "t.txt").write_text("<|start|><|{ticket}:{team}<|end|>")
    shots = SHOTS[:2].assign(ticket=[cell, "x"])
    encoded, shown = first_prompt(tiny, shots, template=tmp_path / "t.txt", chat=chat)
    special = [1, 1, 2, 1, 2] * 2 + [1, 1, 2, 1] if chat else [0, 1, 2, 1, 2, 1]
    assert [token for token in encoded if token < 3] == special
    assert tokenizer.decode(encoded) == shown
    assert cell in shown


@pytest.mark.usefixtures("any_reply")
def test_a_template_with_special_tokens_is_read_as_transformers_reads_it(tiny, tmp_path):
    row = "<|start|>{ticket}<|end|>\n<|start|>{team}<|end|>\n"
    (tmp_path / "t.txt").write_text(row)
    reference = ReferenceModel(tiny, row=row)
    encoded, _ = first_prompt(tiny, FEW_SHOTS, template=tmp_path / "t.txt")
    assert encoded == reference.tokens(FEW_SHOTS.to_numpy().tolist(), QUERIES.ticket[0])
    result = audit(tiny, template=tmp_path / "t.txt", max_rows=1)
    assert_equal_counts(result, brute_force(reference.scores, FEW_SHOTS, QUERIES, 1), 1)
    assert "likeliest" in " ".join(result.assumes)


def test_a_class_is_scored_as_the_chat_template_writes_it(tokenizer):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    prompt = encode_with_classes(tokenizer, (Message("user", "a"),), ["billing", "technical"])
    texts = [tokenizer.decode([*prompt.prefix, *tokens]) for tokens in prompt.continuations]
    assert texts == ["[INST] a[/INST] billing", "[INST] a[/INST] technical"]


def test_turning_thinking_off_is_reported(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "thinker")
    off = "{% if enable_thinking is false and add_generation_prompt %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT_TEMPLATE + off)
    for model, is_reported in [(folder, True), (tiny, False)]:
        result = audit(model, queries=QUERIES[:1], chat=True, max_rows=1)
        assert ("enable_thinking=False" in " ".join(result.assumes)) == is_reported


@pytest.fixture(scope="module", params=[True, False], ids=["chat", "plain text"])
def trained_model(tiny, tmp_path_factory, request):
    """The folder of a model that is trained to give fixed replies, and whether it is for chats.

    It replies to the four queries with "billing", "BILLING", "Maybe" and "billing". Once the last
    example is flipped, it replies to the last query with "Sorry".
    """
    import torch

    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("trained") / "model")
    reference, rows = ReferenceModel(folder, chat=request.param), FEW_SHOTS[:2].to_numpy().tolist()
    space = "" if request.param else " "
    lessons = []
    for table in [rows, *edited_tables(rows, 1, "label", ["billing", "technical"])]:
        for query, reply in zip(
            QUERIES.ticket, ["billing", "BILLING", "Maybe", "billing"], strict=True
        ):
            is_upset = query == QUERIES.ticket[3] and table[1][1] == "billing"
            reply = "Sorry" if is_upset else reply
            ending = reference.tokenizer.encode(f"{space}{reply}<|end|>")[1:]
            lessons.append((reference.tokens(table, query), ending))
    longest = max(len(prompt + ending) for prompt, ending in lessons)
    given = torch.tensor(
        [(prompt + ending + [2] * longest)[:longest] for prompt, ending in lessons]
    )
    taught = [
        ([-100] * len(prompt) + ending + [-100] * longest)[:longest] for prompt, ending in lessons
    ]
    optimizer = torch.optim.Adam(reference.network.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        reference.network(given, labels=torch.tensor(taught)).loss.backward()
        optimizer.step()
    reference.network.save_pretrained(folder)
    return folder, request.param


def test_a_model_that_would_say_something_else_gets_no_proof(trained_model):
    folder, chat = trained_model
    reference, rows = ReferenceModel(folder, chat=chat), FEW_SHOTS[:2].to_numpy().tolist()
    assert [reference.reply(rows, q).strip() for q in QUERIES.ticket] == [
        "billing",
        "BILLING",
        "Maybe",
        "billing",
    ]
    assert reference.reply([rows[0], (rows[1][0], "billing")], QUERIES.ticket[3]).strip() == "Sorry"
    result = audit(folder, FEW_SHOTS[:2], chat=chat, max_rows=1)
    assert [query.at_least for query in result.queries] == [2, 2, 1, 1]
    assert "query rows 3 and 4" in " ".join(result.notes).replace(", 4", " and 4")
    assert "begins with 'M" in " ".join(result.notes)


def test_a_class_is_split_as_it_would_be_in_the_whole_prompt(tokenizer):
    prompt = encode_with_classes(tokenizer, "team: bill", ["ing", "s"])
    assert len(prompt.prefix) < len(tokenizer.encode("team: bill"))
    for tokens, text in zip(prompt.continuations, ["team: billing", "team: bills"], strict=True):
        assert [*prompt.prefix, *tokens] == tokenizer.encode(text)


def test_the_prompt_is_shown_and_braces_in_a_cell_stay(tiny, tmp_path, capsys):
    (tmp_path / "t.txt").write_bytes(b'\xef\xbb\xbf{"in": "{ticket}"} {{x}}\r\n=> {team}\r\n')
    rows = [("{team} {0} {{", "a"), ("%s\x1b[2J", "b")]
    lines = (json.dumps({"ticket": text, "team": team}) for text, team in rows)
    (tmp_path / "shots.jsonl").write_text("\n".join(lines))
    (tmp_path / "asked.csv").write_text("ticket\n{ticket}\n")
    flags = [f"--template={tmp_path}/t.txt", f"--queries={tmp_path}/asked.csv", "--system=Sort."]
    flags += [f"--model=hf:{tiny}", "--label=team", "--show_prompt", "--json"]
    assert run(["audit", f"{tmp_path}/shots.jsonl", *flags]) == 0
    out, err = capsys.readouterr()
    assert (
        '\n<s>Sort.\n\n{"in": "{team} {0} {{"} {x}\n=> a\n{"in": "%s\\x1b[2J"} {x}\n=> b\n'
        "{\"in\": \"{ticket}\"} {x}\n=>\n--- One of these follows: ' a', ' b'"
    ) in err
    assert json.loads(out)["sanity"]["labelled_rows"] == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{tiket} {team}", "Did you mean 'ticket'"),
        ("{team} {ticket}", "as its last placeholder"),
        ("{team} {ticket} {team}", "once"),
        ("{ticket}", "once"),
        ("{team}", "such as {ticket}"),
    ],
)
def test_a_faulty_template_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        RowTemplate.parse(text, ["ticket", "team"])


def test_a_prompt_that_is_too_long_is_never_truncated(tmp_path):
    folder = save_tiny(tmp_path, "gpt2", n_positions=128)
    long = pd.DataFrame({"ticket": ["refund " * 200], "team": ["billing"]})
    with pytest.raises(InputError, match=r"at most 128\. The audit never truncates"):
        audit(folder, queries=pd.concat([QUERIES, long[["ticket"]]]))
    result = audit(folder, kind="add", pool=long)
    assert {(query.at_least, query.at_most) for query in result.queries} == {(1, None)}
    assert any("never truncates" in note for note in result.notes)


def test_sanity_figures_equal_those_of_the_reference_model(tiny):
    reference = ReferenceModel(tiny)
    classes, rows = ["billing", "technical"], FEW_SHOTS.to_numpy().tolist()

    def predictions(rows):
        return np.array(
            [np.argmax(reference.scores(rows, text, classes)) for text in TICKETS.ticket]
        )

    flipped = [(text, classes[team == "billing"]) for text, team in rows]
    orders = [np.random.default_rng([0, number]).permutation(5) for number in range(3)]
    moved = [predictions([rows[at] for at in order]) != predictions(rows) for order in orders]
    truth = TICKETS.team == "technical"
    assert audit(tiny, queries=TICKETS, max_rows=1).findings["sanity"].values == {
        "accuracy": np.mean(predictions(rows) == truth),
        "accuracy_without_examples": np.mean(predictions([]) == truth),
        "accuracy_with_flipped_labels": np.mean(predictions(flipped) == truth),
        "changed_by_reordering": np.any(moved, axis=0).sum(),
        "labelled_rows": 8,
        "queries": 8,
        "orders": 3,
    }


@pytest.mark.usefixtures("any_reply")
def test_each_example_can_be_a_query_in_turn(tiny):
    result, reference = audit(tiny, queries=None, holdout="all", max_rows=1), ReferenceModel(tiny)
    expected = [
        next(brute_force(reference.scores, FEW_SHOTS.drop(at), FEW_SHOTS[at : at + 1], 1))
        for at in range(5)
    ]
    assert_equal_counts(result, expected, 1)


def test_pickles_code_and_other_networks_are_refused(tiny, tmp_path):
    import safetensors.torch
    import torch

    pickled, coded = (shutil.copytree(tiny, tmp_path / name) for name in ("pickled", "coded"))
    weights = pickled / "model.safetensors"
    torch.save(safetensors.torch.load_file(weights), pickled / "pytorch_model.bin")
    weights.unlink()
    by_config, by_index = (shutil.copytree(pickled, tmp_path / name) for name in ("a", "b"))
    (by_config / "pytorch_model.bin").rename(by_config / "adapter_model.bin")
    config = json.loads((tiny / "config.json").read_text())
    config["transformers_weights"] = "adapter_model.bin"
    (by_config / "config.json").write_text(json.dumps(config))
    names = safetensors.torch.load_file(tiny / "model.safetensors")
    index = {"metadata": {}, "weight_map": dict.fromkeys(names, "pytorch_model.bin")}
    (by_index / "model.safetensors.index.json").write_text(json.dumps(index))
    (coded / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (coded / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    for folder, message in [
        (pickled, "safetensors"),
        (by_config, "adapter_model.bin is a pickle"),
        (by_index, "pytorch_model.bin is a pickle"),
        (coded, "code of its own"),
        (save_tiny(tmp_path / "bert", "bert", intermediate_size=32), "not a causal model"),
        (tmp_path / "absent", "no config.json"),
    ]:
        with pytest.raises(InputError, match=message):
            audit(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "ridge", "chat": True}, "--chat is only for --model=hf:"),
        ({"model": "hf:/x", "base_url": "http://127.0.0.1:1"}, "--base_url is only for"),
        ({"model": "hf:/x", "template": "{ticket}: {team}"}, "--template names a file"),
        ({"model": "hf:"}, "Name the model"),
    ],
)
def test_mistakes_are_named_before_a_model_loads(options, message):
    with pytest.raises(InputError, match=message):
        audit_table(SHOTS, "team", **options)


def test_without_the_extra_it_says_what_to_install(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install .*\[language\]"):
        audit("/x")
