"""Stage 2 for multiple choice: read which options a text names. Letters are returned as a string, in its order."""

import re
import string
from collections.abc import Mapping, Sequence
from functools import partial

from open_r1.grading.comparing import same
from open_r1.grading.finding import LONGEST_ANSWER, Answer
from open_r1.grading.notation import folded, plain
from open_r1.grading.reading import read_with
from open_r1.grading.values import DOUBT, Number, Text, read_value

LETTERS = string.ascii_uppercase
Options = Mapping[str, str]  # each letter's text, which is empty if it is not known

_LABEL = re.compile(r"(?:[Oo]ption |[Cc]hoice )?(?:\(?([A-Za-z])\)[.:]?|([A-Z])(?::|\.(?![A-Za-z]\.)))\s*")
_LISTED = re.compile(r"\(?[A-Z]\)?(?:(?: ?[,;&、] ?(?:and )?| and |\s*)\(?[A-Z]\)?)*\.?")
_ARTICLE = r"(?:(?<![a-z] )A|I) (?!(?:or|and|is|matches|seems|fits)\b)\w"  # or the pronoun
_CAPITAL = rf"(?<![\w\\'∠△°^+*=&/-])(?<!\w\()(?!{_ARTICLE})([A-Z])(?![\w'^+*=&-])"
# After any other word, a capital may be part of a name or a unit: "vitamin C", "9 A".
_CHOSEN = rf"(?:^|\(|选|\b(?i:options?|choices?|letter|is|be|choose|select|pick|think|or|and|maybe) |[,/] ?){_CAPITAL}"


def split_label(text: str) -> tuple[str | None, str]:
    """The letter and the rest of "B. 40°"."""
    label = _LABEL.match(text)
    return ((label[1] or label[2]).upper(), text[label.end() :]) if label else (None, text)


def listed_letters(text: str) -> str:
    """The letters of "(B)", "BD" or "B, D", if the text is nothing but different ones."""
    if len(text) > 60:
        return ""
    if letter := re.fullmatch(r"(?i:option |choice )?[^\w\\-]*([a-zA-Z])[^\w+'-]*", text):
        return letter[1].upper()
    letters = "".join(re.findall("[A-Z]", text)) if _LISTED.fullmatch(text) else ""
    return letters if len(set(letters)) == len(letters) else ""


def solution_letters(solution: str, options: Sequence[str]) -> str:
    """The options that a solution names, by their letters or by the text of one. Empty if it names none."""
    if len(solution) > LONGEST_ANSWER:
        return ""
    by_letter = dict(zip(LETTERS, options, strict=False))
    text, label = plain(solution), split_label(plain(solution))[0] or ""
    if text not in by_letter and (quoted := quoted_options(text, by_letter)):
        return quoted[0]
    return next((named for named in (listed_letters(text), label) if named and set(named) <= by_letter.keys()), "")


def quoted_options(text: str, options: Options) -> str:
    """The options whose whole text this is. Case counts only where it tells them apart."""
    for form in (lambda words: " ".join(words.split()).rstrip("."), folded):
        if quoted := [letter for letter, option in options.items() if option and form(plain(option)) == form(text)]:
            return "".join(quoted)
    return ""


def read_choice(answer: Answer, options: Options) -> str | None:
    """Return the letters that an answer chooses: "" if it names no option, and None if it can be read in two ways."""
    return read_with(answer, partial(_bare_choice, options=options), partial(_choice_in_prose, options=options))


def _bare_choice(text: str, options: Options) -> str | None:
    text = plain(text)
    letters = listed_letters(text)
    if letters and set(letters) <= options.keys() and (text in options or not quoted_options(text, options)):
        return None if "\n" in text else letters
    if quoted := quoted_options(text, options):
        return quoted if len(quoted) == 1 else None
    label, rest = split_label(text)
    return label if label and label in quoted_options(rest, options) else None


def _choice_in_prose(text: str, options: Options) -> str | None:
    text = plain(text)
    label, rest = split_label(re.sub(r"^([A-Z])(?:,| -| (?=\())(?! ?\(?[A-Z]\b)", r"\1.", text))
    if label and label in options:  # the rest words the option or gives a reason, unless it says otherwise
        said, meant = read_value(rest), read_value(options[label])
        if isinstance(said, Number) and isinstance(meant, Number) and not (same(said, meant) or same(meant, said)):
            return None
        rest = re.sub(r" \([a-j]\)", lambda other: other[0].upper(), rest.replace(plain(options[label]), ""))
        rivals = quoted_options(rest, options) + "".join(re.findall(_CHOSEN, rest, re.ASCII | re.M))
        return None if options.keys() & set(rivals) - {label} or re.match(r"(?:is|or) ", rest, re.I) else label
    chosen = set()
    for letter, option in sorted(options.items(), key=lambda item: -len(item[1])):
        words = folded(plain(option))
        if len(words) > 1 and words not in ("yes", "no") and isinstance(read_value(option), Text):
            text, count = re.subn(rf"(?i)(?<![\w-]){re.escape(words)}(?![\w-])", f"({letter})", text)
            chosen |= {letter} if count else set()
    chosen |= options.keys() & set(re.findall(_CHOSEN, text, re.ASCII | re.M))
    if not chosen:
        return ""
    named = options.keys() & set(re.findall(_CAPITAL, text, re.ASCII))
    return chosen.pop() if len(chosen | named) == 1 and not DOUBT.search(text) else None
