"""From files as people have them to tokens."""

import csv
import gzip
import json

import datasets
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from launcher.recipes.hf import tokens
from launcher.recipes.hf.batches import pack
from launcher.recipes.hf.layouts import Chat, Pair
from launcher.recipes.hf_causal_lm import CausalLM

from launcher import Refusal
from launcher.base.notices import collecting
from tests.hf.models import CHATML, CHATS, examples, tokenizer, tuning, write_lines

pytestmark = pytest.mark.slow

TOKENIZER = tokenizer()
# Readers that infer types would change every one of these.
PAIRS = [
    {"prompt": 'a, "b";\né', "completion": "2024-01-01"},
    {"prompt": "NA", "completion": "2024-01-02"},
    {"prompt": "007", "completion": "2024-01-03T10:00:00Z"},
]


def as_table(path, records, encoding="utf-8", **options):
    with path.open("w", encoding=encoding, newline="") as file:
        writer = csv.DictWriter(file, list(records[0]), **options)
        writer.writeheader()
        writer.writerows(records)


def in_two(path, records):
    write_lines(path.with_name("1.jsonl"), records[:1])
    as_table(path.with_name("2.csv"), records[1:])


WRITERS = {
    "a.json": lambda path, rows: path.write_text(json.dumps(rows, indent=2), "utf-8-sig"),
    "a.jsonl.gz": lambda path, rows: path.write_bytes(
        gzip.compress("\n".join(map(json.dumps, rows)).encode())
    ),
    "a.csv": as_table,
    "b.CSV": lambda path, rows: as_table(path, rows, "utf-8-sig", delimiter=";"),
    "c.csv": lambda path, rows: path.write_text(
        'Prompt, Completion\n"a, ""b"";\né", 2024-01-01\n  \nNA, 2024-01-02\n'
        "007, 2024-01-03T10:00:00Z",
        "utf-8",
    ),
    "a.tsv": lambda path, rows: as_table(path, rows, "utf-16", delimiter="\t"),
    "a[1].parquet": lambda path, rows: datasets.Dataset.from_list(rows).to_parquet(str(path)),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(str(path)),
    "?.*": in_two,
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_format_gives_the_tokenizers_own_tokens(llama, tmp_path, name):
    WRITERS[name](tmp_path / name, PAIRS)
    expected = [[*TOKENIZER(p["prompt"] + p["completion"])["input_ids"], 1] for p in PAIRS]
    assert [ids for ids, _ in examples(llama, tmp_path / name)] == expected


def learnt_spans(example):
    """Each run of learnt tokens, as text."""
    pieces = zip(TOKENIZER.convert_ids_to_tokens(example.ids), example.learnt, strict=True)
    marked = "".join(piece.replace("|", "") if on else "|" for piece, on in pieces)
    return list(filter(None, marked.split("|")))


@pytest.mark.parametrize(
    ("prompt", "completion", "learnt"),
    [
        ("Answer:\n", "blue", "blue</s>"),
        ("Answer: ", "blue", "▁blue</s>"),
        ("<s>Answer:", " blue</s>", "▁blue</s>"),
    ],
)
def test_a_pair_is_tokenised_as_one_text_with_each_special_token_once(prompt, completion, learnt):
    example = tokens.Encoder(lambda: TOKENIZER).pair(Pair(prompt, completion))
    assert learnt_spans(example) == [learnt]
    assert (example.ids[0], example.ids.count(0), example.ids.count(1)) == (0, 1, 1)


@given(
    st.lists(st.sampled_from(["blue", " ", "b", "\n", "é", "?"]), max_size=80), st.integers(1, 9)
)
def test_chunked_tokenisation_matches_the_whole_text(words, size):
    text = " x".join("".join(words[n : n + 3]) for n in range(0, len(words), 3)) + "."
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "_PIECE", 17)
        patch.setattr(tokens, "_MARGIN", 16)
        assert (
            list(tokens.Encoder(lambda: TOKENIZER).stream(chunks)) == TOKENIZER(text)["input_ids"]
        )


TURNS = [("system", "s"), ("user", "yes"), ("assistant", "yes"), ("user", "q"), ("assistant", "no")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
TEMPLATES = {
    "plain": (CHATML, ["yes<end>", "no<end>"]),
    "thinks only in the last turn": (
        CHATML.replace(
            "{{ m.c", "{% if loop.last and m.role == 'assistant' %}(think){% endif %}{{ m.c"
        ),
        ["yes<end>", "(think)no<end>"],
    ),
    "closes the whole chat": (
        CHATML.replace("{% endif %}", "{% else %}</s>{% endif %}"),
        ["yes<end>", "no<end>▁\n</s>"],
    ),
    "always prompts": (
        CHATML.replace("if add_generation_prompt", "if true"),
        ["yes<end>", "no<end>"],
    ),
    "stops at the next turn": (
        CHATML.replace("<|end|>\n", ""),
        ["yes<start>", "no<start>"],
    ),
    "has no special tokens": (
        "{% for m in messages %}{{ m.role }}:{{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}",
        ["yes\n", "no\n"],
    ),
    "moves the system's text to the last question": (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[{% if loop.revindex < 3 %}"
        "{{ messages[0].content }}{% endif %}{{ m.content }}]{% else %}{{ m.content }}</s>"
        "{% endif %}{% endfor %}",
        ["yes</s>", "no</s>"],
    ),
}


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_assistants_turns_are_learnt(name):
    own = tokenizer()
    own.chat_template, expected = TEMPLATES[name]
    example = tokens.Encoder(lambda: own).chat(Chat(MESSAGES))
    stop = [own.convert_tokens_to_ids("<|start|>")] * (name == "stops at the next turn")
    assert example.ids == own.apply_chat_template(MESSAGES, return_dict=True)["input_ids"] + stop
    assert learnt_spans(example) == expected


def test_loss_mask_matches_transformers_assistant_mask():
    marking = CHATML.replace(
        "{{ m.content }}<|end|>",
        "{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% else %}{{ m.content }}<|end|>{% endif %}",
    ).replace("{% endif %}\n{% endfor", "{% endif %}{{ '\n' }}{% endfor")
    theirs = TOKENIZER.apply_chat_template(
        MESSAGES, chat_template=marking, return_dict=True, return_assistant_tokens_mask=True
    )
    ours = tokens.Encoder(lambda: TOKENIZER).chat(Chat(MESSAGES))
    assert (ours.ids, ours.learnt) == (theirs["input_ids"], theirs["assistant_masks"])


def test_a_tokenizer_without_offsets_marks_the_completion_too():
    ids, learnt = tokens.Encoder(transformers.ByT5Tokenizer).pair(Pair("ab", "é"))
    assert len(ids) == 5 and learnt == [False, False, True, True, True]


ASKED = [{"role": "user", "content": "q\n\ni"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        (
            {
                "conversations": [
                    {"from": "human", "value": "q\n\ni"},
                    {"from": "gpt", "value": "a"},
                ]
            },
            {},
        ),
        ({"instruction": "q", "input": "i", "output": "a"}, {}),
        ({"input": "q\n\ni", "output": "a"}, {"instruction": "input"}),
        ({"prompt": json.dumps(ASKED[:1]), "completion": json.dumps(ASKED[1:])}, {}),
        ({"prompt": ASKED[:1], "completion": ASKED[1:]}, {}),
        ({"prompt": "unused", "messages": json.dumps(ASKED)}, {}),
        ({"text": "unused", "Q": "q\n\ni", "A": "a"}, {"instruction": "Q", "output": "A"}),
    ],
)
def test_every_layout_gives_the_same_chat(llama, tmp_path, record, columns):
    given = examples(llama, write_lines(tmp_path / "a.jsonl", [record]), columns=columns)
    assert given == examples(llama, write_lines(tmp_path / "b.jsonl", [{"messages": ASKED}]))


def test_a_column_that_no_record_has_is_refused(llama, tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"instruction": "q", "context": "i", "output": "a"}])
    with pytest.raises(Refusal, match=r"recipe\.columns\.input=contxt"):
        examples(llama, path, columns={"input": "contxt"})


def calling(arguments):
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [ASKED[0], {"role": "assistant", "content": "", "tool_calls": [call]}]}


CALLS = [calling({"x": 1}), calling({"city": "Oslo"})]


def test_a_tool_call_has_its_own_arguments_however_they_were_stored(llama, tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}"
    (template := tmp_path / "tools.jinja").write_text(CHATML.replace("<|end|>", f"{calls}<|end|>"))
    datasets.Dataset.from_list(CALLS).to_parquet(str(tmp_path / "a.parquet"))
    write_lines(tmp_path / "a.jsonl", [calling('{"x":1}'), calling('{"city":"Oslo"}')])
    for name in ("a.parquet", "a.jsonl"):
        found = examples(llama, tmp_path / name, chat_template=str(template))
        learnt = [learnt_spans(tokens.Example(*example)) for example in found]
        assert learnt == [['{"x":▁1}<end>'], ['{"city":▁"Oslo"}<end>']]


def test_long_examples_are_refused_dropped_or_cut_with_counts(llama, tmp_path):
    lengths = [(1, 1), (2, 20), (20, 2)]
    path = write_lines(
        tmp_path / "a.jsonl", [{"prompt": "a" * p, "completion": "c" * c} for p, c in lengths]
    )
    with pytest.raises(Refusal, match=r"line 2: it has 25 tokens.* 2 of 3 (?s:.*)context=25"):
        examples(llama, path, context=10)
    for long, sizes, counts in (
        ("drop", [5], "0 were cut and 2"),
        ("cut", [5, 10], "1 were cut and 1"),
    ):
        with collecting([]) as notices:
            assert [len(ids) for ids, _ in examples(llama, path, context=10, long=long)] == sizes
        assert counts in notices[0]


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        (
            "a.csv",
            b"question,answer\na,b\n",
            r"row 2: .* has question, answer(?s:.*)recipe.columns",
        ),
        ("a.csv", b"prompt,completion\na,b,c\n", r"row 2(?s:.*)in quotes"),
        ("a.csv", b"prompt,completion\na,b\n\nc,\n", "row 4: it needs prompt and completion"),
        ("a.csv", b"text\ncaf\xe9\n", "line 2(?s:.*)iconv"),
        ("a.json", b'[{"text": "a"},\n]', "line 2: it is not JSON"),
        ("a.jsonl", b'{"prompt": "a", "completion": 4}', "completion is 4, which is not text"),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": "a"}]}', "never speaks"),
        ("a.jsonl", b'{"messages": [{"role": "asistant", "content": "a"}]}', "mean assistant"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}')[:-9], "not a whole gzip file"),
        ("a.parquet", b"PAR1", "a.parquet cannot be read"),
        ("a.tsv", b'text\n"Hi" she said\n', "double its own"),
        ("a.json", b'{"id": 1, "body": "a"}', "has id, body"),
        ("a.txt", b'{"text": "a"}', r"begins with JSON records(?s:.*)ends in \.jsonl"),
        ("a.json", b'{\n"data": []\n}', "neither an array"),
        ("a.jsonl", b'{"text": "a\\ud83d"}', "half of a character"),
        ("a.jsonl", json.dumps(CALLS[0]).encode(), "template leaves those out"),
        ("a.xlsx", b"PK", "Save it as"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_data_file_is_refused_with_its_cause(llama, tmp_path, name, contents, cause):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(Refusal, match=cause):
        examples(llama, tmp_path / name)


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_hub_name_is_loaded_through_datasets(cli, llama):
    result = cli.fresh("prepare", *tuning(llama), "recipe.data=someone/chats", HF_HUB_OFFLINE="1")
    result.refused("someone/chats is no file", "could not be loaded as a data set")


def test_an_evaluation_file_leaves_all_the_data_for_training(llama, tmp_path):
    other = str(write_lines(tmp_path / "b.jsonl", PAIRS))
    recipe = CausalLM(str(llama), str(llama / "chats.jsonl"), eval_data=other)
    assert (len(recipe.train_data()), len(recipe.eval_data())) == (len(CHATS), len(PAIRS))


@pytest.mark.cpu_only
def test_prepare_shows_what_is_learnt(cli, llama):
    assert "assistant\n[[blue<|end|>]]" in cli("prepare", *tuning(llama)).expect(0).out


@given(st.lists(st.integers(0, 40), min_size=1, max_size=20), st.integers(40, 99))
def test_packing_keeps_each_example_once_and_adds_no_padding(lengths, context):
    rows = pack(lengths, context)
    width = max(sum(lengths[number] for number in row) for row in rows)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert width <= context and width * len(rows) <= max(lengths) * len(lengths)
