"""What a word is. The triggers and the fast model share this, so a change here is a new model format."""

import re
import unicodedata

_MARKS = "".join(filter(lambda char: unicodedata.category(char)[0] == "M", map(chr, range(0x10000))))
"""Accents and Indic vowel signs, at which Python's \\w would cut a word in two."""
_UNSPACED = "\u0e01-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30ff\u3400-\u9fff\uf900-\ufaff"
"""Thai, Lao, Burmese, Khmer, kana and Han put no space between words, so each character stands for one."""

WORD = rf"[^\W{_UNSPACED}]+(?:[{_MARKS}]+[^\W{_UNSPACED}]*)*|\w[{_MARKS}]*"
MARKUP = r"</?[a-zA-Z][^<>]{0,200}>|&#?\w{1,8};"
_MARKUP = re.compile(MARKUP)


def fold(text: str) -> str:
    """Lower-case `text`, spell its accents one way, and drop HTML tags and entities."""
    return unicodedata.normalize("NFC", _MARKUP.sub(" ", text).lower())
