"""Splits captions as pycocoevalcap does with Stanford's PTB tokenizer, but without Java."""

import re

_SPELLINGS = str.maketrans(
    {"\u2019": "'", "\xad": "", "\xa3": " # ", "\u20ac": " $ ", "\xa2": " cents "}
    | {"\xbd": " 1/2 ", "\xbc": " 1/4 ", "\xbe": " 3/4 "}
    | dict.fromkeys("\u2018\u201c\u201d\xab\xbb\u2013\u2014\u2026", ' " ')
)
_ENTITIES = {"&amp;": "&", "&quot;": '"', "&apos;": "'", "&lt;": "<", "&gt;": ">", "&nbsp;": " "}
_BRACKETS = {"(": "-lrb-", ")": "-rrb-", "[": "-lsb-", "]": "-rsb-", "{": "-lcb-", "}": "-rcb-"}

# These keep their full stop; the capitalised ones are ordinary words in lower case.
_ABBREVIATIONS = (
    "(?i:mrs?|ms|drs?|prof|jr|sr|st|ste|mt|ft|ave|blvd|rd|sq|vs|etc|inc|co|corp|ltd|bros|dept|univ"
    "|capt|col|gen|gov|lt|sgt|rev|sen|rep|pres|est|tel|jan|feb|mar|apr|jun|jul|aug|sept?|oct|nov"
    "|dec|mon|tues?|wed|thu|thurs|fri|calif|fla|colo|mich|minn|penn|ind|kan|bldg|ct|al|ext|hon|det)"
    "|Ark|Del|Ill|La|Mass|Miss|Ore|Pa|Wash"
)
_OPENERS = "A|An|The|This|That|These|There|They|Then|It|He|She|We|In|At|As|But|One|Some|Many|Other"
_LETTER, _ALNUM = r"(?:[^\W\d_]|[\u0300-\u036f])", r"(?:[^\W_]|[\u0300-\u036f])"
_END = r"(?![^\W\d_])"
_CLITIC = rf"(?i:'(?:s|m|d|re|ve|ll)){_END}"
_WORD = rf"{_LETTER}{_ALNUM}*(?:[.!?]{_LETTER}{_ALNUM}*)*"
_PART = rf"(?:[dDoOlL]'(?={_ALNUM}{{2}}))?{_ALNUM}+"

# At each place the longest match wins, then the first. Where a rule has a group, that is the
# token and the rest is read again.
_RULES = [
    re.compile(rule)
    for rule in (
        rf"(?i:(can)not|(gon|wan)na|(got)ta|(lem|gim)me|('t)(?:is|was)){_END}",
        rf"(?i:([a-z]*[a-mo-z])n't|n't){_END}",
        rf"({_WORD}){_CLITIC}",
        _CLITIC,
        rf"(?i:'n'|'n{_END}|'em|'till?|'cause|'[2-9]0s|'\d\d(?!\S)|ol'|dunkin'|c'mon|y'(?=[a-z]))",
        rf"[A-HJ-XZn]'{_LETTER}{{2,}}|{_LETTER}+[aeiouyAEIOUY]'[aeiouA-Z]{_LETTER}*",
        rf"(?:{_ABBREVIATIONS})\.|(?i:nos?|figs?)\.(?= ?\d)",
        rf"[A-Za-z](?:\.[A-Za-z])+\.|[A-Za-z]\.(?! +(?:{_OPENERS}) )",
        _WORD,
        rf"(?:{_WORD}|{_PART}(?:[-_]{_PART})*)\.(?=[,;:])",
        rf"{_PART}(?:[-_]{_PART})*",
        r"[A-Za-z\d][A-Za-z\d.,]*(?:-[A-Za-z\d]+)+",
        r"[A-Za-z\d]+(?:-[A-Za-z]+){0,2}(?:/[A-Za-z\d]+(?:-[A-Za-z]+){0,2}){1,2}",
        r"[-+]?(?:\d*(?:[.:,]\d+)+|\d+)",
        r"(?:\d{1,4} )?\d{1,4}/\d{1,4}",
        r"[A-Z]+(?:[&+][A-Z]+)+|[A-Z]*\$|[cC](?:\+\+|#)",
        rf"https?://[^\s\"<>|()]*[^\s\"<>|().!?,-]|\w[\w.]*@\w+(?:\.\w+)*|@[A-Za-z_]\w*|#{_LETTER}+",
        r"</?[A-Za-z][\w:.-]*/?>|[:;=]-?[()DPp](?![A-Za-z\d])",
        r"[?!]+|\*+|_+|#+|-+|\.{3,}|''|.",
    )
]
_DROPPED = re.compile(r"['`\"?!,:;]|''|\.+|-{1,4}|[^\x00-\uffff]")
_PLAIN = re.compile(r"(?!(?i:cannot|gonna|wanna|gotta|lemme|gimme))[A-Za-z]+(?= |$)")


def tokenize(text: str) -> str:
    """Lower-case tokens joined by spaces, without quotes and sentence punctuation."""
    for entity, character in _ENTITIES.items():
        text = text.replace(entity, character)
    text = " ".join(text.translate(_SPELLINGS).split())
    tokens, at = [], 0
    while at < len(text):
        match = _PLAIN.match(text, at) or max(
            filter(None, (rule.match(text, at) for rule in _RULES)), key=lambda m: m.end()
        )
        token = match[match.lastindex or 0]
        at += len(token)
        if token != " " and token.isprintable() and not _DROPPED.fullmatch(token):
            # "1 1/2" is one token, held together by a no-break space.
            tokens.append("".join(_BRACKETS.get(c, c) for c in token.lower().replace(" ", "\xa0")))
    return " ".join(tokens)
