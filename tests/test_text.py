import codecs
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from launcher import text
from launcher.base import limits
from launcher.base.errors import Refusal

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
characters = st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("text") / "data"


@given(
    st.lists(st.text(characters)),
    st.sampled_from(ENCODINGS),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(4, 40),
)
def test_text_reads_the_same_however_it_was_saved(file, lines, encoding, ending, chunk):
    file.write_bytes("".join(line + ending for line in lines).encode(encoding))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "_CHUNK_CHARACTERS", chunk)
        assert list(text.read_lines(file)) == list(enumerate(lines, 1))


@given(st.lists(st.text(characters)), st.sampled_from(ENCODINGS))
def test_json_lines_skip_blank_lines(file, texts, encoding):
    records = [{"text": item} for item in texts]
    lines = [json.dumps(record, ensure_ascii=False) + "\r\n \r\n" for record in records]
    file.write_bytes("".join(lines).encode(encoding))
    assert list(text.read_json_lines(file)) == [(2 * n + 1, r) for n, r in enumerate(records)]


def test_utf_16_is_read_without_a_byte_order_mark(file):
    file.write_bytes("one\ntwo\n".encode("utf-16-be"))
    assert "".join(text.read_chunks(file)) == "one\ntwo\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{}\n{"text": "caf\xe9"}\n', "line 2: byte 0xe9"),
        (codecs.BOM_UTF8 + b'{}\n\n{"text": "a",}\n', "line 3: it is not JSON"),
        (b'{}\n{"text": "a\0"}\n', "line 2: a NUL"),
        ("{}\n{}".encode("utf-16")[:-1], "not valid utf-16-le text"),
        (b"[1]\n", "line 1: it is not a JSON object"),
        (b"{}\n" + b"[" * 100_000, "line 2: it is not JSON"),
        (b"{}\n" + b" " * (limits.LINE_CHARACTERS + 2), "line 2: it is over the limit"),
    ],
    ids=["cp1252", "comma", "nul", "truncated", "list", "deep", "long"],
)
def test_bad_data_is_refused_with_its_line_number(file, content, message):
    file.write_bytes(content)
    with pytest.raises(Refusal, match=message):
        list(text.read_json_lines(file))
