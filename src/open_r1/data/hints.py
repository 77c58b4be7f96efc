"""`--teacher_hint`: text that a teacher is shown with a row's question, and the student is not."""

from collections.abc import Iterable
from dataclasses import dataclass

from open_r1.data.chats import Chat, as_parts, field_names, with_fields
from open_r1.data.columns import Cells
from open_r1.data.example import Example
from open_r1.grading.solutions import as_text, solution_text
from open_r1.utils.errors import UsageError


@dataclass(frozen=True)
class Hint:
    """Text in which `{solution}` stands for the row's solution, and any other `{name}` for that column."""

    text: str

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse a hint that no row would get."""
        lacking = set(field_names(self.text))
        for example in examples:
            if self.of(example) is not None:
                return
            lacking -= self._fields(example).keys()
        names = " and ".join(f"{{{name}}}" for name in sorted(lacking or field_names(self.text)))
        raise UsageError(f"--teacher_hint names {names}, and no training row has a value for that. Name a column.")

    def of(self, example: Example) -> str | None:
        """The row's hint, or None if a column that it names is empty there."""
        fields = self._fields(example)
        return with_fields(self.text, fields) if fields.keys() == set(field_names(self.text)) else None

    def prompt(self, example: Example) -> Chat | str:
        """The row's prompt, with its hint on a line after the last question. Plain text has it first."""
        prompt, hint = example.prompt, self.of(example)
        if hint is None:
            return prompt
        if isinstance(prompt, str):
            return f"{hint}\n{prompt}"
        last = max((index for index, message in enumerate(prompt) if message["role"] == "user"), default=0)
        parts = [*as_parts(prompt[last]["content"]), {"type": "text", "text": f"\n{hint}"}]
        if len(parts) > 1 and parts[-2]["type"] == "text":  # some templates strip each part
            parts[-2:] = [{"type": "text", "text": parts[-2]["text"] + parts[-1]["text"]}]
        return [*prompt[:last], prompt[last] | {"content": parts}, *prompt[last + 1 :]]

    def _fields(self, example: Example) -> dict[str, str]:
        cells = Cells({**example.columns, "solution": example.solution}).filled(field_names(self.text))
        return {name: (solution_text if name == "solution" else as_text)(cell) for name, cell in cells.items()}
