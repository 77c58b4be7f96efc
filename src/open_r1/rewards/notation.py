"""One spelling for the many ways to write a value: Unicode, LaTeX, markdown, number words and units."""

import re
import unicodedata

_ONES = "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "
_ONES += "seventeen eighteen nineteen"
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SMALL = {word: value for value, word in enumerate(_ONES.split())}
_SMALL |= {word: 20 + 10 * place for place, word in enumerate(_TENS.split())}
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9}
_PARTS = {"half": 2, "halve": 2, "third": 3, "quarter": 4, "fourth": 4, "fifth": 5, "sixth": 6}
_PARTS |= {"seventh": 7, "eighth": 8, "ninth": 9, "tenth": 10, "hundredth": 100}

_BELOW_100 = rf"(?:(?:{'|'.join(_TENS.split())})[- ](?:{'|'.join(_ONES.split()[1:10])})|{'|'.join(_SMALL)})\b"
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

# A unit is a product of these. A library of units would also read most variables, and words such as "at", as one.
_UNIT_WORD = (
    r"(?:kilo|centi|milli|deci)?met(?:er|re)s?|inch(?:es)?|ft|feet|foot|yards?|miles?|units?|deg(?:rees?)?"
    r"|rad(?:ians?)?|mph|min|sec|hrs?|lbs?|[kMGcdmμn]?(?:m|g|[lL]|Pa|Hz|Ω|mol|eV|cal|Wh)|[kMGmμn][sNJVWAFC]"
)
_UNIT_LETTER = "[shNJVWAKCFT]"  # by itself it may be a variable, so it needs a space before it and nothing after
_POWER = r"(?: ?\^ ?\{?-?[1-4]\}?\^?|(?<=m)[23]| squared| cubed)?"
_ANY_UNIT = rf"(?:{_UNIT_WORD}|{_UNIT_LETTER}){_POWER}"
_UNIT = re.compile(
    r"(?:(?<=[\d})])|(?<=\\pi)) ?(?:(?:square|sq\.?|cubic|nautical) )?"
    rf"(?:{_ANY_UNIT}(?: ?(?:[/*]|per) ?{_ANY_UNIT}){{1,3}}|(?:/(?=\w\w))?(?:{_UNIT_WORD}){_POWER})"
    r"(?![a-zA-Z\d^_(]| ?[-+*/] ?[\d(\\a-z])"
    rf"|(?<=\d) {_UNIT_LETTER}(?=$|[.,])|(?<=\d)(?:st|nd|rd|th)\b"
)
_THOUSANDS = re.compile(r"(?<![\d.,])(?<!\d )(?!(?<=[(\[])\d+,\d+[)\]])[1-9]\d{0,2}([, ])\d{3}(?:\1\d{3})*(?![, ]?\d)")
_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_BRACED = r"\{((?:[^{}]|\{[^{}]*\})*)\}"

Rewrite = tuple[re.Pattern[str], str]


def _rewrites(*pairs: tuple[str, str]) -> list[Rewrite]:
    return [(re.compile(pattern), replacement) for pattern, replacement in pairs]


# Unicode normalisation would turn these into plain digits and letters.
_BEFORE_NFKC = _rewrites(
    (f"[{_SUPERSCRIPTS}]+", r"^{\g<0>}"),
    ("[¼-¾⅐-⅞]", r" \g<0>"),
    ("[º˚℃]", "°"),
    ("。", ". "),
    ("[，、]", ", "),
)
_MARKUP = _rewrites(
    ("[−–—]", "-"),
    (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
    (r"\*\*|__|`|\\?\$|(?<!\\)\\[()\[\]]|\\(?:left|right|displaystyle)(?![a-z])|\\! ?|<\|\w+\|>|[\u200b\ufeff]", ""),
    (r"(?<=\d)(?:\{,\}|\\,)(?=\d{3})", ","),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~(?=\D)", " "),
    (rf"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox) ?{_BRACED}", r" \1"),
    (r"(?:\{\})?\^ ?\{? ?(?:\\circ|o)(?:\}|\b)|\\circ\b|\\degree\b", "°"),
    (r"\\%| ?\b(?:per ?cent(?:age)?|pct)\b(?<!the percentage)", "%"),
    (r"(?<=\d) %", "%"),
    (r"[^\S\n]+", " "),
)
_SYMBOLS = _rewrites(
    (r"(?<![\d.])(\d+)° ?(\d+) ?['′]", r"(\1+\2/60)"),
    (r" ?°(?:[CF]\b)?|[€£¥]", ""),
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
    (r"\\frac ?(\d) ?\{", r"\\frac{\1}{"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"π|(?<![a-zA-Z\\])[Pp]i(?![a-zA-Z])", r"\\pi "),
    (r"√|(?<![a-zA-Z\\])sqrt|\b(?:the )?square root of |根号", r"\\sqrt"),
    ("∛", r"\\sqrt[3]"),
    (r"(\\sqrt(?:\[\d\])?) ?(\d+(?:\.\d+)?)", r"\1{\2}"),
    (r"(\\sqrt(?:\[\d\])?) ?\(((?:[^()]|\([^()]*\))*)\)", r"\1{\2}"),
    (r"(?<![a-zA-Z\\])(sin|cos|tan|log|ln)(?![a-z])", r"\\\1"),
    (" +", " "),
)
_OPERATOR_WORDS = _rewrites(
    (r"(?<=\d) point (?=\d)", "."),
    (r"(?<=\d) and a half\b", " 1/2"),
    (r"(?i)\b(?:minus|negative) (?=[\d\\])|负(?=\d)", "-"),
    *((rf"(?<=[\d}}]) {word} (?=[\d\\])", sign) for word, sign in (("plus", "+"), ("times", "*"), ("divided by", "/"))),
    (r"(?<=\d) squared\b", "^2"),
    (r"(?<=\d) cubed\b", "^3"),
    *((rf"(?<=\d) {word}\b", f"*{value}") for word, value in _SCALES.items()),
    *((f"(?<=\\d){sign}", f"*{value}") for sign, value in (("百", 100), ("千", 1000), ("万", 10**4), ("亿", 10**8))),
    *((rf"(?:(?<=\d)|\b[Aa])[- ]{word}s?\b", f"/{value}") for word, value in _PARTS.items()),
    (r"(?<![\w})\]] )(?<![\w})\]])/(?=\d)", "1/"),
)


def plain(text: str) -> str:
    """The text without markdown, LaTeX's decoration or full-width forms."""
    text = unicodedata.normalize("NFKC", _rewrite(text, _BEFORE_NFKC))
    return _rewrite(text, _MARKUP).strip()


def in_symbols(text: str) -> str:
    """`plain` text with its numbers in digits, its roots and π in LaTeX, and no units."""
    text = _PRONOUN.sub(r"\1it", text)
    text = _THOUSANDS.sub(lambda number: number[0].replace(number[1], ""), text)
    text = _CHINESE_NUMBER.sub(_chinese_value, _NUMBER_WORDS.sub(_english_value, text))
    return _rewrite(_UNIT.sub("", _rewrite(text, _SYMBOLS)), _OPERATOR_WORDS).strip()


def _rewrite(text: str, rewrites: list[Rewrite]) -> str:
    for pattern, replacement in rewrites:
        text = pattern.sub(replacement, text)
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
    if not number[0]:
        return ""
    tens = _CHINESE_DIGITS.get(number["tens"], 1) if number["ten"] else 0
    return str(10 * tens + _CHINESE_DIGITS.get(number["ones"], 0))
