"""Users' text stays text in the tables for papers."""

import re

from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from launcher.reports.papers import as_latex, as_markdown
from launcher.reports.table import one_line, with_spread

TEXT = st.text('\\`*_{}[]<>|&~$!#%^-()/:a1 \n"', max_size=8).map(lambda text: f"{text.strip()}x")


@given(TEXT, TEXT)
def test_markdown_parser_reads_names_and_values_back_as_plain_text(name, value):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(as_markdown([{name: value, "n": 3}], None))
    cells = [[(part.type, part.content) for part in t.children] for t in tokens if t.children]
    assert cells == [[("text", one_line(text))] for text in (name, "n", value, "3")]


@given(TEXT, TEXT)
def test_latex_has_no_command_or_separator_from_names_and_values(name, value):
    _, _, _, head, _, body, _, _ = as_latex([{name: value, "n": 3}], None).splitlines()
    harmless = r"\\[#$%&_{}]|\\text[a-z]+\{\}|\\texttt\{\\char34\}|\{[\[\]*]?\}"
    for line in (head, body):
        assert re.fullmatch(r"[^\\{}$&#^_%~\[\]*]* & [n3] \\\\", re.sub(harmless, "", line))
    assert r"\input" not in as_latex([{"key": r"\input{/etc/passwd}"}], None)


def test_winner_is_bold_with_its_spread():
    rows = [{"lr": "0.1", "eval_loss": with_spread(2.12345, 0.0041)}]
    assert r"0.1 & \textbf{2.123 $\pm$ 0.004} \\" in as_latex(rows, (0, "eval_loss"))
    assert "| 0.1 | **2.123 ± 0.004** |" in as_markdown(rows, (0, "eval_loss"))


def test_searched_values_are_shortened_and_a_small_spread_stays_visible():
    rows = [{"lr": "0.044764680455073584", "loss": with_spread(11.63, 0.0012)}]
    assert "| 0.04476 | 11.63 ± 1.2e-03 |" in as_markdown(rows, None)
