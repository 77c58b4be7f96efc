"""Question templates in Jinja, as EasyR1 writes them: `{{ content }}` is the question, and other names are columns."""

import functools
import re
from collections.abc import Mapping

import jinja2
from jinja2 import meta, sandbox

from open_r1.utils.errors import UsageError

_QUESTION_NAMES = ("content", "question")
# Doubled braces alone are not enough: templates for str.format have them, as in `{question} \boxed{{}}`.
_SHOWS_THE_QUESTION = re.compile(r"\{\{-?\s*(?:content|question)\b")
# A checkpoint brings its template, and may be someone else's.
_ENVIRONMENT = sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined)


class JinjaTemplate:
    def __init__(self, text: str) -> None:
        try:
            self._template = _ENVIRONMENT.from_string(text)
        except jinja2.TemplateSyntaxError as error:
            raise UsageError(f"Line {error.lineno} of the question template is not Jinja: {error.message}") from error
        self.columns = sorted(meta.find_undeclared_variables(_ENVIRONMENT.parse(text)).difference(_QUESTION_NAMES))

    def render(self, question: str, fields: Mapping[str, str]) -> str:
        try:
            return self._template.render({**fields, **dict.fromkeys(_QUESTION_NAMES, question)})
        except (jinja2.TemplateError, TypeError, ValueError, ArithmeticError) as error:
            raise UsageError(f"the question template fails on it: {error}") from error


@functools.lru_cache(maxsize=256)
def jinja_template(text: str) -> JinjaTemplate | None:
    """Compile a template, if it is in Jinja."""
    return JinjaTemplate(text) if _SHOWS_THE_QUESTION.search(text) else None
