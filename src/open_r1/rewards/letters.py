"""The option letters that a text puts forward."""

import re

_LABEL = re.compile(r"(?:[Oo]ption |[Cc]hoice )?(?:\(?([A-Za-z])\)|([A-Z])(?::|\.(?![A-Za-z]\.)))\s*")
_LETTER = re.compile(
    r"(?<![\w\\'∠△°^+*=-])(?<!\w\()"
    r"(?![AI] (?!(?:or|and|is|because|since|as|matches|seems|fits)\b)(?:[a-z]{2}|\d+[a-zA-Z]))"  # an article, or "I"
    r"([A-Z])(?![\w'^+*=-])",
    re.ASCII,
)
# After a noun or a number, a capital is part of a name or a unit: "vitamin C", "9 A". These words are neither.
_BEFORE_AN_OPTION = (
    "options? choices? answers? letter is are be was it's or and but not so thus hence therefore then maybe perhaps "
    "probably either both think believe guess say choose chose select pick with to"
)
_NAMED_THING = re.compile(rf"\b(?!(?i:{_BEFORE_AN_OPTION.replace(' ', '|')}) )(?:[a-zA-Z]{{2,}}|\d+) [A-Z]\b")
_SEVERAL = re.compile(r"\(?[A-J]\)?(?:(?: ?[,;&、] ?(?:and )?| and | ?)\(?[A-J]\)?)+\.?")
_ANOTHER_OPTION = re.compile(
    r"(?:^|^and\b|\bmaybe\b|[,/&]) ?\(?[A-Z]\)?\W*$|(?i:\bor) \(?[A-Z]\b|\b[A-J], [A-J]\b"
    r"|(?:^|\s)\(?[A-J](?:[):]|\.\s)|, \([a-j]\)"
)
_DENIED = re.compile(r"(?:\bnot|n't|\bexcept)(?: be)?(?: option)? \(?[A-Z]\b|\b[A-Z]\)? is (?:not|wrong|incorrect)")


def split_label(text: str) -> tuple[str | None, str]:
    """The letter and the rest of "B. 40°"."""
    label = _LABEL.match(text)
    return ((label[1] or label[2]).upper(), text[label.end() :]) if label else (None, text)


def without_label(text: str) -> str:
    """The "40°" of "B. 40°", "B 40°" and "40° (B)"."""
    return re.sub(r"^[A-E] (?=\d[\d.]*(?:$|[^a-zA-Z\d.]))| \([A-E]\)\.?$", "", split_label(text)[1] or text)


def leads_with_letter(text: str) -> bool:
    return bool(split_label(text)[0] or re.match(r"[A-Z]\n", text))


def listed_letters(text: str) -> set[str]:
    """The letters of "BD" or "B, D", if the text is nothing but different ones."""
    letters = re.findall("[A-J]", text) if len(text) < 60 and _SEVERAL.fullmatch(text) else []
    return set(letters) if len(set(letters)) == len(letters) else set()


def stated_letters(text: str) -> set[str]:
    if re.fullmatch(r"\W*[a-zA-Z]\W*", text) and not re.search(r"[-\\]", text):
        return {re.sub(r"\W", "", text).upper()}
    label, rest = split_label(re.sub(r"^([A-Z])(?:\n| (?=\((?![A-Z]\)|or\b)))", r"\1. ", text))
    rest = "\n".join(line for line in rest.split("\n") if not _DENIED.search(line) or label in _LETTER.findall(line))
    if label and not _ANOTHER_OPTION.search(rest):  # the rest is the option's text, or a reason
        return {label}
    text = re.split(r"(?<=\b[A-Z]),? (?:because|since)\b", text)[0]
    if _DENIED.search(text):
        return set()
    return set(_LETTER.findall(_NAMED_THING.sub("", text))) | ({label} if label else set())
