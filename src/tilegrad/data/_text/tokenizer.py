"""Cuts text into words."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Mapping

_ALONE = re.escape(string.punctuation) + "¡¿«»\u2010-\u205e\u3001-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[^\s{_ALONE}]+|\S")
_PLAIN_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def split(text: str) -> list[str]:
    """The words in lower case. A punctuation mark, or a Chinese or Japanese character, is one."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower().translate(_PLAIN_QUOTES))


def commonest(counts: Mapping[str, int], most: int, *, least_count: int = 1) -> tuple[str, ...]:
    """Up to `most` of the keys, the commonest first and ties in alphabetical order."""
    ranked = Counter(dict(sorted(counts.items()))).most_common(most)
    return tuple(name for name, count in ranked if count >= least_count)
