"""One spelling for the many ways to write a value: Unicode, LaTeX, markdown and number words."""

import functools
import re
import unicodedata
from collections.abc import Iterable

_ONES = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
_TEENS = "ten eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen".split()  # noqa: SIM905
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety".split()  # noqa: SIM905
_COMPOUNDS = [f"{tens}-{ones}".removesuffix("-zero") for tens in _TENS for ones in _ONES]
_SMALL = {word: value for value, word in enumerate([*_ONES, *_TEENS, *_COMPOUNDS])}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ORDINALS = ("third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth", "tenth")
_PARTS = {"half": 2, "halve": 2, "quarter": 4} | {word: part for part, word in enumerate(_ORDINALS, 3)}

_BELOW_100 = rf"(?:{'|'.join(reversed(_SMALL)).replace('-', '[- ]')})\b"
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_NUMBER_WORDS = re.compile(rf"\b(?:{_BELOW_100}|a(?= {_SCALE}))(?: {_SCALE}(?:(?: and)? {_BELOW_100})?)*", re.I)
# "the red one" and "one of them" count nothing.
_PRONOUN = re.compile(
    r"\b((?:the|this|that|each|every|another|any|which|no|an?|in) (?:(?!is |are |has |have |of )[a-z]+ ){0,2})one\b"
    r"(?! (?:hundred|thousand|million|point))|\bone(?= of\b| another\b)",
    re.I,
)
_CHINESE_DIGITS = {character: value for value, character in enumerate("零一二三四五六七八九")} | {"两": 2}
_CHINESE_NUMBER = re.compile(
    r"(?<![第百千万])(?:(?P<tens>[一二三四五六七八九])?(?P<ten>十))?(?P<ones>[零一二两三四五六七八九])?"
    r"(?<=[零一二两三四五六七八九十])(?=[个度只辆件条米]|\W|$)"
)

_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?![, ]?\d)")
_TUPLE = re.compile(r"(?<=[(\[])[-\d.]+(?:,[-\d.]+)+(?=[)\]])")
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_BRACED = r"\{((?:[^{}]|\{[^{}]*\})*)\}"
_QUOTES = "\"'“”‘’"
_SYNONYMS = {"true": "yes", "false": "no", "grey": "gray"}
_SENTENCE_END = re.compile(r"(?<=[.!?])(?<!^\w\.)\s+|\n", re.M)  # but not after a label, as in "B. 40°"

# Unicode normalisation would turn these into plain digits and letters.
_BEFORE_NFKC = (
    (f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}"),
    ("[¼-¾⅐-⅞]", r" \g<0>"),
    ("[º˚]", "°"),
    ("。", ". "),
    ("[，、]", ", "),
)
_MARKUP = (
    ("[−–—]", "-"),
    (r"\\! ?", ""),
    (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
    (r"(?:\\\$|^([^$]*)\$(?=[^$]*$)) ?(\d[\d,]*(?:\.\d+)?(?: [mb]illion)?)", r"\1\2 dollar"),  # a $ that opens nothing
    (r"(?:(?<=[\d)])|(?<=\b[a-zA-Z]))\*\*(?=-?\d|\()", "^"),
    (r"\*\*|__|`|\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|<\|\w+\|>|[\u200b\ufeff]", ""),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~(?=\D)", " "),
    (rf"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?{_BRACED}", r" \1"),
    (r"(?:\{\})?\^ ?\{? ?(?:\\circ|o)(?:\}|\b)|\\circ\b|\\degree\b", "°"),
    (r"\\%| ?\b(?:per ?cent(?:age)?|pct)\b(?<!the percentage)", "%"),
    (r"(?<=\d) %", "%"),
    (r"[^\S\n]+", " "),
)
_SYMBOLS = (
    (r"(?<![\d.])(\d+)° ?(\d+) ?['′]", r"(\1+\2/60)°"),
    (r"(sin|cos|tan) ?(?:\(([\d.]+) ?°\)|([\d.]+) ?°)", r"\1(\2\3π/180)"),
    (r"° ?([CF])\b", r"°\1"),
    (r"[€£¥]|(?<=\d)(?:st|nd|rd|th)\b", ""),
    (r"\b([ap])\.m\b\.?", r"\1m"),
    (r"(?<=\d )\\mu ?(?=[a-zA-Z]$)", "μ"),
    (r"[×·•∙⋅]|\\times|\\cdot(?!s)", "*"),
    (r"[÷⁄]|\\div\b", "/"),
    (r"\\approx", "≈"),
    (r"\\neq?(?![a-z])|!=", "≠"),
    (r"\\leq?(?![a-z])|<=", "≤"),
    (r"\\geq?(?![a-z])|>=", "≥"),
    (r"\\lt(?![a-z])", "<"),
    (r"\\gt(?![a-z])", ">"),
    (r"\\Omega\b", "Ω"),
    (r"\\[cdt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(?:(\d)|\{([^{}]*)\})", r"\\frac{\1}{\2\3}"),
    (r"π|(?<![a-zA-Z\\])[Pp]i(?![a-zA-Z])", r"\\pi "),
    (r"√|(?<![a-zA-Z\\])sqrt|\b(?:the )?square root of |根号", r"\\sqrt"),
    ("∛", r"\\sqrt[3]"),
    (r"(\\sqrt(?:\[\d\])?) ?(\d+(?:\.\d+)?)", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d\])?) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
    (r"(?<![a-zA-Z\\])(sin|cos|tan|log|ln)(?![a-z])", r"\\\1"),
    (" +", " "),
)
_OPERATOR_WORDS = (
    (r"(?<=\d) point (?=\d)", "."),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?i)\b(?:minus|negative) (?=[\d\\])|负(?=\d)", "-"),
    *((rf"(?<=[\d}}]) {word} (?=[\d\\])", sign) for word, sign in (("plus", "+"), ("times", "*"), ("divided by", "/"))),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    *((rf"(?<=\d) {word}s?\b", f"({value})") for word, value in _SCALES.items()),
    *((rf"(?<=\d){sign}(?![米克])", f"e{power}") for sign, power in (("百", 2), ("千", 3), ("万", 4), ("亿", 8))),
    *((rf"(?:(?<=\d)|\b[Aa])[- ]{word}s?\b", f"/{value}") for word, value in _PARTS.items()),
    (r"(?<![\w})\]] )(?<![\w})\]])/(?=\d)", "1/"),
)


@functools.lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """The text without markdown, LaTeX's decoration or full-width forms."""
    text = unicodedata.normalize("NFKC", _rewrite(text, _BEFORE_NFKC))
    return _rewrite(text, _MARKUP).strip()


def in_symbols(text: str) -> str:
    """`plain` text with its numbers in digits, and its roots and π in LaTeX."""
    text = _PRONOUN.sub(r"\1it", text)
    text = _TUPLE.sub(lambda numbers: numbers[0].replace(",", ", "), text)
    text = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    text = _CHINESE_NUMBER.sub(_chinese_value, _NUMBER_WORDS.sub(_english_value, text))
    return _rewrite(text, _SYMBOLS + _OPERATOR_WORDS).strip()


def folded(text: str) -> str:
    """`plain` text without case, spacing, an article, or the quotes and punctuation around it."""
    words = " ".join(text.casefold().split())
    words = words.lstrip(_QUOTES).rstrip(_QUOTES + " .") or words
    words = re.sub(r"^(?:an?|the) (?=[a-z]{2})(?!or\b|and\b)|(?<=[a-z]{2})!$", "", words)
    return _SYNONYMS.get(words, words)


def sentences(text: str) -> list[str]:
    return [sentence.strip() for sentence in _SENTENCE_END.split(text) if re.search(r"\w", sentence)]


def _rewrite(text: str, rewrites: Iterable[tuple[str, str]]) -> str:
    for pattern, replacement in rewrites:
        text = re.sub(pattern, replacement, text)
    return text


def _english_value(words: re.Match[str]) -> str:
    total = current = 0
    for word in re.split("[- ]", words[0].casefold()):
        if _SCALES.get(word, 0) >= 1000:
            total, current = total + max(current, 1) * _SCALES[word], 0
        elif word in _SCALES:
            current = max(current, 1) * _SCALES[word]
        else:
            current += _SMALL.get(word, 0)
    return str(total + current)


def _chinese_value(number: re.Match[str]) -> str:
    tens = _CHINESE_DIGITS.get(number["tens"], 1) if number["ten"] else 0
    return number[0] and str(10 * tens + _CHINESE_DIGITS.get(number["ones"], 0))
