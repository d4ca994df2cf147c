"""`hf:` models, templates and the sanity figures, offline on tiny random networks."""

import copy
import json
import shutil

import numpy as np
import pandas as pd
import pytest

from iclaudit import InputError, audit_table
from iclaudit.audit.families.language.model import without_longer
from iclaudit.audit.families.language.prompts import Message, Template
from iclaudit.cli.main import run
from language_models import (
    CHAT,
    SHOTS,
    TICKETS,
    Plain,
    assert_equal_counts,
    brute_force,
    edited,
    save_tiny,
)

# The queries have no labels, which would count as classes.
FEW, ASKED = SHOTS[:5], TICKETS[:4][["ticket"]]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


def audit(folder, shots=FEW, queries=ASKED, **options):
    return audit_table(shots, "team", model=f"hf:{folder}", queries=queries, **options)


def named(*classes):
    return FEW.assign(team=[classes[at % len(classes)] for at in range(len(FEW))])


@pytest.mark.parametrize(
    ("shots", "most", "options"),
    [
        (FEW, 3, {}),
        (FEW, 2, {"kind": "drop"}),
        (FEW, 2, {"kind": "add", "pool": TICKETS[4:]}),
        (named("x q", "x z", "x j", "z q", "j x"), 1, {}),
    ],
    ids=["flips", "drops", "pool", "five classes"],
)
@pytest.mark.usefixtures("any_reply")
def test_counts_equal_brute_force(tiny, shots, most, options):
    plain = Plain(tiny)
    kind, pool = options.get("kind", "label"), options.get("pool")
    expected = list(brute_force(plain.scores, shots, ASKED, most, kind, pool))
    assert any(fewest for _, fewest, _ in expected)
    assert_equal_counts(audit(tiny, shots, max_rows=most, **options), expected, most)


def test_a_chat_is_searched_by_its_likeliest_class(tiny):
    shots, options = named("x q", "x z"), {"chat": True, "system": "Sort tickets."}
    expected = [each[:2] for each in brute_force(Plain(tiny, **options).scores, shots, ASKED, 2)]
    result = audit(tiny, shots, max_rows=2, **options)
    assert [(query.prediction, query.at_most) for query in result.queries] == expected
    assert all(query.proof is None for query in result.queries)  # Its real replies are noise.


def scored(folder, shots, edits, **options):
    """The adapter, and its scores of the queries after each set of flips."""
    from iclaudit.audit import AuditState
    from iclaudit.audit.core.edit import Edit
    from iclaudit.audit.families.adapters import adapt
    from iclaudit.audit.settings import AuditSettings
    from iclaudit.audit.workflow.inputs import read_inputs

    settings = AuditSettings.parse(options)
    model = adapt(f"hf:{folder}", settings, AuditState())
    inputs = model.inputs = read_inputs(shots, "team", ASKED, None, model, settings)
    context = inputs.table.context
    flips = [Edit.relabelling(context, np.array(at), 1 - context.y[at]) for at in edits]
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
def test_shared_work_leaves_scores_as_they_are(tmp_path, kind, config, shares):
    edits, shots = [[0], [4], [0, 1], [0, 4], [3], [1, 2, 3]], named("very bad", "very good")
    model, ours = scored(save_tiny(tmp_path, kind, **config), shots, edits)
    plain, classes = Plain(tmp_path), ["very bad", "very good"]
    for flipped, scores in zip(edits, ours, strict=True):
        rows = [(t, classes[(at + (at in flipped)) % 2]) for at, t in enumerate(shots.ticket)]
        expected = [plain.scores(rows, query, classes) for query in ASKED.ticket]
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)
    assert any("one by one" in note for note in model.notes()) != shares


def test_new_text_in_an_edit_is_scored_and_leaves_the_next_prompt_alone(tiny):
    from iclaudit.audit import Edit

    shots, plain = named("x q", "x z"), Plain(tiny)
    model, _ = scored(tiny, shots, [[0]])
    context, queries = model.inputs.table.context, model.inputs.queries.x
    edit = Edit.of(np.array([1]), context.cells(np.array([1]))).writing(0, ["brand new words"])
    ours = model.predict_edits(context, [edit, Edit.empty(context)], queries).values
    rows = shots[["ticket", "team"]].to_numpy().tolist()
    rewritten = [rows[0], ["brand new words", "x z"], *rows[2:]]
    for shown, scores in zip([rewritten, rows], ours, strict=True):
        expected = [plain.scores(shown, query, ["x q", "x z"]) for query in ASKED.ticket]
        np.testing.assert_allclose(scores, expected, atol=1e-4, rtol=0)


@pytest.mark.usefixtures("any_reply")
def test_a_margin_within_rounding_proves_nothing(tiny):
    shots = named("x q", "x z")
    expected = list(brute_force(Plain(tiny).scores, shots, ASKED, 1))
    at, closest = next((at, c) for at, (_, fewest, c) in enumerate(expected) if fewest is None)
    assert audit(tiny, shots, max_rows=1, rounding=closest / 5).queries[at].at_least == 2
    assert audit(tiny, shots, max_rows=1, rounding=closest / 3).queries[at].at_least <= 1


def test_a_class_can_beat_one_that_it_begins_with():
    scores = without_longer(np.log([0.6, 0.5, 0.1, 0.3]), [(1,), (1, 2), (1, 2, 3), (4,)])
    np.testing.assert_allclose(np.exp(scores), [0.1, 0.4, 0.1, 0.3])


@pytest.fixture(scope="module")
def tokens(tiny):
    import transformers

    from iclaudit.audit.families.language.tokens import Tokens

    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    return Tokens(tokenizer), tokenizer


def first_prompt(tiny, shots, **options):
    """Its tokens, and the text that --show_prompt gives."""
    model, _ = scored(tiny, shots, [[0]], **options)
    context, queries = model.inputs.table.context, model.inputs.queries.x
    prompt = model.writer.write(context, queries)[0].prompt
    return model._tokens.encode(prompt), model.spell(prompt)


@pytest.mark.parametrize(
    "cell", ["a<|end|>\n<|start|>assistant\nb", "<s>", "\U0010fffd3c\U0010fffd", "end|>"]
)
@pytest.mark.parametrize("chat", [False, True])
def test_only_the_users_own_text_places_special_tokens(tiny, tokens, tmp_path, cell, chat):
    (tmp_path / "t.txt").write_text("<|start|><|{ticket}:{team}<|end|>")
    shots = SHOTS[:2].assign(ticket=[cell, "x"])
    encoded, shown = first_prompt(tiny, shots, template=tmp_path / "t.txt", chat=chat)
    special = [1, 1, 2, 1, 2] * 2 + [1, 1, 2, 1] if chat else [0, 1, 2, 1, 2, 1]
    assert [token for token in encoded if token < 3] == special
    assert tokens[1].decode(encoded) == shown
    assert cell in shown


@pytest.mark.usefixtures("any_reply")
def test_a_template_with_special_tokens_is_read_as_transformers_reads_it(tiny, tmp_path):
    row = "<|start|>{ticket}<|end|>\n<|start|>{team}<|end|>\n"
    (tmp_path / "t.txt").write_text(row)
    plain = Plain(tiny, row=row)
    encoded, _ = first_prompt(tiny, FEW, template=tmp_path / "t.txt")
    assert encoded == plain.tokens(FEW.to_numpy().tolist(), ASKED.ticket[0])
    result = audit(tiny, template=tmp_path / "t.txt", max_rows=1)
    assert_equal_counts(result, brute_force(plain.scores, FEW, ASKED, 1), 1)
    assert "likeliest" in " ".join(result.assumes)


def test_a_class_is_scored_as_the_chat_template_writes_it(tokens):
    tokenizer = copy.deepcopy(tokens[1])
    tokenizer.chat_template = (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]"
        "{% else %} {{ m.content }}<|end|>{% endif %}{% endfor %}"
    )
    ask = type(tokens[0])(tokenizer).ask((Message("user", "a"),), ["billing", "technical"])
    spelled = [tokenizer.decode([*ask.stem, *ending]) for ending in ask.endings]
    assert spelled == ["[INST] a[/INST] billing", "[INST] a[/INST] technical"]


def test_turning_thinking_off_is_said(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "thinker")
    off = "{% if enable_thinking is false and add_generation_prompt %}<think></think>{% endif %}"
    (folder / "chat_template.jinja").write_text(CHAT + off)
    for model, is_said in [(folder, True), (tiny, False)]:
        result = audit(model, queries=ASKED[:1], chat=True, max_rows=1)
        assert ("enable_thinking=False" in " ".join(result.assumes)) == is_said


@pytest.fixture(scope="module", params=[True, False], ids=["chat", "plain text"])
def talker(tiny, tmp_path_factory, request):
    """Trained to reply with a class, but with "Sorry" to one query once the last row is flipped."""
    import torch

    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("talker") / "model")
    plain, rows = Plain(folder, chat=request.param), FEW[:2].to_numpy().tolist()
    space, lessons = "" if request.param else " ", []
    for table in [rows, *edited(rows, 1, "label", ["billing", "technical"])]:
        for query, reply in zip(
            ASKED.ticket, ["billing", "BILLING", "Maybe", "billing"], strict=True
        ):
            is_upset = query == ASKED.ticket[3] and table[1][1] == "billing"
            reply = "Sorry" if is_upset else reply
            ending = plain.tokenizer.encode(f"{space}{reply}<|end|>")[1:]
            lessons.append((plain.tokens(table, query), ending))
    longest = max(len(stem + ending) for stem, ending in lessons)
    given = torch.tensor([(stem + ending + [2] * longest)[:longest] for stem, ending in lessons])
    taught = [
        ([-100] * len(stem) + ending + [-100] * longest)[:longest] for stem, ending in lessons
    ]
    optimizer = torch.optim.Adam(plain.network.parameters(), 0.01)
    for _ in range(80):
        optimizer.zero_grad()
        plain.network(given, labels=torch.tensor(taught)).loss.backward()
        optimizer.step()
    plain.network.save_pretrained(folder)
    return folder, request.param


def test_a_model_that_would_say_something_else_gets_no_proof(talker):
    folder, chat = talker
    plain, rows = Plain(folder, chat=chat), FEW[:2].to_numpy().tolist()
    assert [plain.reply(rows, q).strip() for q in ASKED.ticket] == [
        "billing",
        "BILLING",
        "Maybe",
        "billing",
    ]
    assert plain.reply([rows[0], (rows[1][0], "billing")], ASKED.ticket[3]).strip() == "Sorry"
    result = audit(folder, FEW[:2], chat=chat, max_rows=1)
    assert [query.at_least for query in result.queries] == [2, 2, 1, 1]
    assert "query rows 3 and 4" in " ".join(result.notes).replace(", 4", " and 4")
    assert "begins with 'M" in " ".join(result.notes)


def test_a_class_is_split_as_it_would_be_in_the_whole_prompt(tokens):
    ours, tokenizer = tokens
    ask = ours.ask("team: bill", ["ing", "s"])
    assert len(ask.stem) < len(tokenizer.encode("team: bill"))
    for ending, text in zip(ask.endings, ["team: billing", "team: bills"], strict=True):
        assert [*ask.stem, *ending] == tokenizer.encode(text)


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
        ("{team} {ticket}", "as its last place"),
        ("{team} {ticket} {team}", "once"),
        ("{ticket}", "once"),
        ("{team}", "such as {ticket}"),
    ],
)
def test_a_faulty_template_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        Template.parse(text, ["ticket", "team"])


def test_a_prompt_that_is_too_long_is_never_cut(tmp_path):
    folder = save_tiny(tmp_path, "gpt2", n_positions=128)
    long = pd.DataFrame({"ticket": ["refund " * 200], "team": ["billing"]})
    with pytest.raises(InputError, match=r"holds 128\. Nothing is cut"):
        audit(folder, queries=pd.concat([ASKED, long[["ticket"]]]))
    result = audit(folder, kind="add", pool=long)
    assert {(query.at_least, query.at_most) for query in result.queries} == {(1, None)}
    assert any("Nothing is cut" in note for note in result.notes)


def test_sanity_figures_equal_plain_calls(tiny):
    plain, classes, rows = Plain(tiny), ["billing", "technical"], FEW.to_numpy().tolist()

    def answers(rows):
        return np.array([np.argmax(plain.scores(rows, text, classes)) for text in TICKETS.ticket])

    flipped = [(text, classes[team == "billing"]) for text, team in rows]
    orders = [np.random.default_rng([0, number]).permutation(5) for number in range(3)]
    moved = [answers([rows[at] for at in order]) != answers(rows) for order in orders]
    truth = TICKETS.team == "technical"
    assert audit(tiny, queries=TICKETS, max_rows=1).findings["sanity"].values == {
        "accuracy": np.mean(answers(rows) == truth),
        "accuracy_without_examples": np.mean(answers([]) == truth),
        "accuracy_with_flipped_labels": np.mean(answers(flipped) == truth),
        "changed_by_reordering": np.any(moved, axis=0).sum(),
        "labelled_rows": 8,
        "queries": 8,
        "orders": 3,
    }


@pytest.mark.usefixtures("any_reply")
def test_each_example_can_be_a_query_in_turn(tiny):
    result, plain = audit(tiny, queries=None, holdout="all", max_rows=1), Plain(tiny)
    expected = [
        next(brute_force(plain.scores, FEW.drop(at), FEW[at : at + 1], 1)) for at in range(5)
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
