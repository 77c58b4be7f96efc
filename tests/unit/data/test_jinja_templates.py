"""Question templates in Jinja."""

import pytest

from open_r1.data.chats import PRESETS, texts
from open_r1.data.example import BadRow
from open_r1.data.options import DataOptions
from open_r1.data.splits import Split
from open_r1.utils.errors import UsageError
from tests.support import data


@pytest.fixture
def asked(tmp_path):
    def prompt(template, question="<image>Find x. ", file="prompt.jinja"):
        rows = data.write_r1v_file(tmp_path, [[(56, 56)]], lambda row: {"problem": question, "unit": "cm"})
        (tmp_path / file).write_text(template, encoding="utf-8")
        options = DataOptions(dataset_name=rows, question_template=str(tmp_path / file))
        return options.examples(Split(), needs_solution=True)[0].prompt

    return prompt


def test_easyr1s_form_gives_the_prompt_of_its_preset(asked):
    preset = PRESETS["easyr1"]
    assert asked(preset.replace("{question}", "{{ content | trim }}") + "\r\n") == asked(preset, file="prompt.txt")


def test_columns_are_variables_and_an_image_stays_at_its_mark(asked):
    (message,) = asked("Solve: {{ content }}{% if unit %} In {{ unit | upper }}.{% endif %}")
    assert [part.get("text") for part in message["content"]] == ["Solve: ", None, "Find x. In CM."]


def test_a_question_stays_text(asked):
    assert texts(asked("{{ content }}", "Is {{ 7 * 7 }} {% odd %}?")) == ["Is {{ 7 * 7 }} {% odd %}?"]


def test_doubled_braces_alone_are_not_jinja(asked):
    assert texts(asked(r"{question} In \boxed{{}}.", file="prompt.txt")) == [r"Find x. In \boxed{{}}."]


@pytest.mark.parametrize("expression", ["solution", "units", "content.__class__.__mro__"])
def test_the_solution_an_unknown_column_and_pythons_insides_are_out_of_reach(asked, expression):
    with pytest.raises(BadRow, match="the question template fails on it"):
        asked(f"{{{{ content }}}} {{{{ {expression} }}}}")


def test_a_mistake_is_refused_with_its_line(asked):
    with pytest.raises(UsageError, match="Line 2 of the question template"):
        asked("{{ content }}\n{% if %}")
