"""Templates, fields and files as other tools write them, and what the export then does."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import pytest
import torch
import transformers
from launcher.recipes.hf import tokens
from launcher.recipes.hf.layouts import BadRecord, RecordParser
from launcher.recipes.hf_causal_lm import CausalLM

from launcher import Refusal
from tests.hazards import using
from tests.hf import models
from tests.hf.models import CHATML, examples, tuning, write_lines
from tests.support.cells import engines, over

pytestmark = pytest.mark.slow

SPECIAL = ["<user>", "<bot>", "<tool>", "<call>", "</call>", "<result>", "</result>"]
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}</call>{% endfor %}"
NEXT_ROLE = (
    "{% for m in messages %}<{{ m.role.replace('assistant', 'bot') }}>{{ m.content }}"
    + CALLS
    + "{% endfor %}{% if add_generation_prompt %}<bot>{% endif %}"
)
INLINE = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ m.content }}</result>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<|start|>{{ m.role }}:{% endif %}"
    "{{ m.content }}" + CALLS + "{{ '<result>' if m.tool_calls else '<|end|>' }}{% endif %}"
    "{% endfor %}{% if add_generation_prompt and messages[-1].role == 'user' %}"
    "<|start|>assistant:{% endif %}"
)
THINKING = "{{ tools | tojson if tools }}{{ mood }}" + CHATML.replace(
    "{{ m.content }}", "{{ m.thinking }}{{ m.content }}" + CALLS
)
TIDE = {"name": "tide", "arguments": {}}


def message(role, content, **more):
    return {"role": role, "content": content, **more}


ASKED = message("user", "Tide?")
CALLING = [
    ASKED,
    message("assistant", "", tool_calls=[{"function": TIDE}]),
    message("tool", "SECRET"),
]


def shown(template, record):
    """The example as text, with what is learnt in brackets."""
    tokenizer = models.tokenizer()
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.chat_template = template
    ids, learnt = tokens.Encoder(lambda: tokenizer).chat(RecordParser({})(record, True))
    pieces = zip(tokenizer.convert_ids_to_tokens(ids), learnt, strict=True)
    text = "".join(f"[{piece}]" if is_learnt else piece for piece, is_learnt in pieces)
    return text.replace("][", "").replace("▁", "").replace("\n", "")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (NEXT_ROLE, "<user>Tide?<bot>[<call>tide</call><tool>]SECRET<bot>[High<user>]"),
        (INLINE, "assistant:[<call>tide</call><result>]SECRET</result>[High<|end|>]"),
    ],
    ids=["next role", "inline result"],
)
def test_loss_mask_covers_assistant_output_and_its_stop_token(template, expected):
    assert shown(template, {"messages": [*CALLING, message("assistant", "High")]}).endswith(
        expected
    )


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        *(
            (
                {
                    "messages": [
                        ASKED,
                        message("assistant", "no", **flag),
                        ASKED,
                        message("assistant", "yes"),
                    ]
                },
                "assistantno<|end|><|start|>userTide?<|end|><|start|>assistant[yes<|end|>]",
            )
            for flag in ({"train": False}, {"loss": False}, {"loss_weight": 0.0})
        ),
        (
            {
                "messages": [
                    ASKED,
                    message("assistant", [{"text": "no", "train": False}, {"text": "yes"}]),
                ]
            },
            "assistantno[yes<|end|>]",
        ),
        ({"messages": [ASKED, message("assistant", "4", reasoning_content="hm")]}, "[hm4<|end|>]"),
        (
            {
                "messages": [ASKED, message("assistant", "4")],
                "chat_template_kwargs": {"mood": "calm"},
            },
            "calm<s>",
        ),
        (
            {
                "conversations": [
                    {"from": "human", "value": "?"},
                    {"from": "function_call", "value": json.dumps([TIDE, TIDE])},
                ],
                "tools": json.dumps([{"name": "tide"}]),
            },
            '[{"type":"function","function":{"name":"tide"}}]<s><|start|>user?<|end|>'
            "<|start|>assistant[<call>tide</call><call>tide</call><|end|>]",
        ),
    ],
)
def test_record_fields_follow_other_tools_conventions(record, expected):
    assert expected in shown(THINKING, record)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [ASKED, message("assistant", "4", reasoning="hm")]}, "leaves that out"),
        (
            {"prompt": [ASKED], "completion": [message("assistant", "4")], "label": False},
            "label is",
        ),
        ({"messages": [ASKED, message("assistant", "4", loss_weight=0.5)]}, "loss_weight 0.5"),
    ],
)
def test_unsupported_record_field_is_refused(record, cause):
    with pytest.raises(BadRecord, match=cause):
        shown(CHATML, record)


@pytest.mark.parametrize("column", ["label", "kto_tag"])
def test_an_undesirable_kto_record_is_refused_however_its_label_is_spelled(column):
    def read(label):
        return RecordParser({})({"prompt": "q", "completion": "a", column: label}, False)

    for label in (False, 0, 0.0, "0", "0.0", "False", "FALSE", " no "):
        with pytest.raises(BadRecord, match=f"its {column} is .* not wanted"):
            read(label)
    assert {read(label) for label in (True, 1, 1.0, "1", "yes", 10, 0.5, None)} == {("q", "a")}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("title.csv", "My export,\n\nprompt,completion\na,b\n"),
        ("dated.csv", "Exported,2024-01-01\nprompt,completion\na,b\n"),
        ("sep.csv", "sep=|\nprompt|completion\na|b\n"),
        ("padded.csv", "prompt,completion\na,b,,\n"),
    ],
)
def test_spreadsheet_titles_and_padding_are_ignored(llama, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    clean = write_lines(tmp_path / "clean.jsonl", [{"prompt": "a", "completion": "b"}])
    assert examples(llama, tmp_path / name) == examples(llama, clean)


@pytest.mark.parametrize(
    "text", ["Export\n\ntext\na\n", "# Export\ntext\na\n", "My export;\nid;text\n1;a\n"]
)
def test_a_title_above_a_text_column_is_skipped(llama, tmp_path, text):
    (tmp_path / "a.csv").write_text(text)
    clean = write_lines(tmp_path / "clean.jsonl", [{"text": "a"}])
    assert examples(llama, tmp_path / "a.csv") == examples(llama, clean)


def test_chats_that_pandas_has_written_into_cells_are_chats(llama, tmp_path):
    record = {"prompt": [ASKED], "completion": [message("assistant", "High")]}
    (table := tmp_path / "a.csv").write_text(
        'prompt,completion\n"{}","{}"'.format(*record.values())
    )
    assert examples(llama, table) == examples(llama, write_lines(tmp_path / "a.jsonl", [record]))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.txt", "prompt\tcompletion\na\tb\n", r"ends in \.tsv"),
        ("a.tsv", 'prompt\tcompletion\na\t"b\nc\td\ne\tf"\n', "row 2: a cell begins with a quote"),
        ("a.csv", "prompt,completion\na,b\nc,d, and e\n", "row 3: it has 3 cells"),
        ("a.csv", "question,answer\nq,a\nIts name?,text\nq,a\n", "line 3: .* look like rows"),
        ("a.csv", ",question,answer\n0,Its name?,text\n1,q,a\n", "line 2: .* look like rows"),
        ("a.csv", 'question,answer\nq,"a\n\ntext\nb"\n', "line 4: .* look like rows"),
        ("a.csv", "word\nfont\ntext\npage\n", "line 3: .* look like rows"),
    ],
)
def test_an_ambiguous_table_is_refused_with_the_cause(llama, tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(Refusal, match=cause):
        examples(llama, tmp_path / name)


def test_a_long_text_is_tokenised_in_pieces_with_the_same_tokens(monkeypatch):
    encoder, text, longest = tokens.Encoder(models.tokenizer), "a blue  sky. " * 12_000, []
    whole, placed = encoder.pair(tokens.Pair("", text)).ids, encoder._with_offsets
    monkeypatch.setattr(
        encoder, "_with_offsets", lambda part: longest.append(len(part)) or placed(part)
    )
    assert list(encoder.text(text)) == whole and max(longest) < len(text) / 2


def test_held_out_split_is_per_file_and_eval_data_is_used_whole(llama, tmp_path, capsys):
    def file(name, count):
        return str(write_lines(tmp_path / name, [{"prompt": name[0], "completion": "b"}] * count))

    files = [file("a.jsonl", 290), file("c.jsonl", 10)]
    recipe = CausalLM(str(llama), files)
    recipe.prepare()
    firsts = [
        [int(ids[2]) for ids, _ in each] for each in (recipe.train_data(), recipe.eval_data())
    ]
    rare = recipe.tokenizer.convert_tokens_to_ids("c")
    assert [(len(each), each.count(rare)) for each in firsts] == [(270, 9), (30, 1)]
    assert "270 examples with 1,350 tokens, of which 540 are learnt" in capsys.readouterr().out
    assert len(CausalLM(str(llama), files[1], eval_data=files).eval_data()) == 300
    assert (
        len(CausalLM(str(llama), files[1], eval_data=files, eval_examples=256).eval_data()) == 256
    )


def test_a_model_that_is_loaded_whole_has_its_constants_in_fp32(tmp_path):
    folder = models.save(tmp_path, "gemma", dtype=torch.bfloat16, hidden_size=24, head_dim=8)
    embedding = CausalLM(str(folder)).pretrained.whole().get_input_embeddings()
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert torch.equal(embedding(torch.arange(4)), expected.get_input_embeddings()(torch.arange(4)))


@pytest.mark.matrix(but=["ddp-32-x2-cpu-True"])
@pytest.mark.parametrize("tied", [False, True])
@over(ranks=[2], keep=engines("32", "16"))
def test_added_tokens_train_under_lora(train, tmp_path, cell, ranks, tied):
    folder = models.save(tmp_path / "model", lacking=3, tie_word_embeddings=tied)
    lora = ["recipe.lora.rank=2", "recipe.lora.merge=true"]
    run = train(*tuning(folder, *lora, *cell.overrides()), ranks=ranks)
    load = transformers.AutoModelForCausalLM.from_pretrained
    base, merged = load(folder), load(run.path / "pretrained")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(run.path / "adapter")
    rows = merged.get_output_embeddings().weight
    assert torch.equal(rows[:-3], base.get_output_embeddings().weight)
    assert len(rows[-3:].unique(dim=0)) > 1  # they began equal
    ids = torch.arange(len(rows))[None, -9:]
    torch.testing.assert_close(adapted(input_ids=ids).logits, merged(input_ids=ids).logits)
    assert merged.generation_config.eos_token_id == [1, 4]  # the template ends turns with <|end|>


class Preferring(CausalLM):
    """As DPO does, it compares with the model without its adapter."""

    def loss(self, model, batch):
        own = super().loss(model, batch)
        with torch.no_grad(), model.disable_adapter():
            reference = super().loss(model, batch)
        return own - 0.5 * reference


@pytest.mark.matrix(but=["fsdp*cpu"])
@over(ranks=[2], keep=lambda cell: engines("32")(cell) and cell.engine in ("fsdp", "deepspeed3"))
def test_disable_adapter_matches_one_rank_when_sharded(train, llama, cell, ranks):
    job = tuning(llama, "recipe.lora.rank=2", using(Preferring)[1])
    run, alone = train(*job, *cell.overrides(), ranks=ranks), train(*job)
    assert run.column("loss") == pytest.approx(alone.column("loss"), rel=1e-4)


class Hub(BaseHTTPRequestHandler):
    """The few requests of the hub's client, for the models in `server.commits`."""

    def do_HEAD(self):
        self.do_GET(has_body=False)

    def do_GET(self, has_body=True):
        path, commits, headers = self.path.partition("?")[0], self.server.commits, {}
        commit = next((each for each in commits if each in path), list(commits)[-1])
        folder, status = commits[commit], 200
        files = [str(each.relative_to(folder)) for each in folder.rglob("*") if each.is_file()]
        if "gated" in path and "/api/" not in path:
            status, body, headers = 403, b"", {"X-Error-Code": "GatedRepo"}
        elif "/tree/" in path:
            listed = [
                {"type": "file", "path": name, "size": (folder / name).stat().st_size, "oid": name}
                for name in files
            ]
            body = json.dumps(listed).encode()
        elif "/api/" in path:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "own/model", "sha": commit, "siblings": siblings}).encode()
        else:
            name = path.partition("/resolve/")[2].partition("/")[2].replace("%2F", "/")
            body = (folder / name).read_bytes()
            headers = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}
            self.server.fetched.add(name)
        self.send_response(status)
        for header in {**headers, "Content-Length": len(body)}.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * has_body)

    def log_message(self, *_):
        pass


@pytest.mark.matrix
@pytest.mark.cpu_only
def test_run_pins_its_hub_revision(cli, tmp_path):
    first, second = models.save(tmp_path / "1"), models.save(tmp_path / "2", hidden_size=24)
    (first / "consolidated.safetensors").write_text("another program's copy")
    (first / "additional_chat_templates").mkdir()
    (first / "additional_chat_templates/tool_use.jinja").write_text(CHATML)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits, server.fetched = {"a" * 40: first}, set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        online = {"HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
        online["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        job = [*tuning(first), "recipe.model=own/model"]
        cli.fresh(*job, "hydra.run.dir=run", **online).expect(0)
        assert "additional_chat_templates/tool_use.jinja" in server.fetched
        assert "consolidated.safetensors" not in server.fetched
        assert f"own/model@{'a' * 40}" in (cli.folder / "run/.hydra/config.yaml").read_text()

        server.commits["b" * 40] = second
        next((tmp_path / "home").rglob("model.safetensors")).unlink()
        cli.fresh("resume", "run", "train.steps=5", **online).expect(0)
        cli.fresh("prepare", *job, "recipe.model=own/gated", **online).refused("is gated")
        cli.fresh("prepare", *job, **online).expect(0)
        server.shutdown()
    cli.fresh(*job, "hydra.run.dir=offline", **online | {"HF_HUB_OFFLINE": "1"}).expect(0)
    assert cli.run("offline").weights["model.norm.weight"].shape == (24,)
