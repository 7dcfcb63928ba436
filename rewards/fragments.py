"""Find an English line that meets its count by stopping in mid-sentence, such as "The baby started to"."""

import re

_NEVER_LAST = re.compile(r"a|an|the|my|your|our|their|its|and|or|but|than|if|because|very|as|[b-hj-z]")
_PREPOSITION = re.compile(r"to|with|of|for|at|from|into")
# After one of these a preposition may well come last, as in "Where are you from?" or "a pen to write with".
_STRANDS = re.compile(r"(?:what|who|whom|whose|where|which|that|to)(?:'s)?")
# GRPO finds "by" as a last syllable that costs no meaning. It belongs there only after a verb that takes it.
_TAKES_BY = (
    r"(?:go|pass|stand|sit|stop|drop|come|get|run|walk|roll|drift|float|flow|fly|slip|rush|hurry|sail|ride|march|creep"
    r"|tick|race|speed|blow|sweep|drive|spin|swing|live|know|swear)(?:e?s)?|\w{2,}(?:ing|ed)|read"
    r"|went|gone|stood|sat|came|got|ran|flies|flew|flown|rode|crept|blew|swept|drove|spun|swung|known"
)
_ENDS_WELL_ON_BY = re.compile(
    rf"\b(?:(?:{_TAKES_BY})(?: (?:me|you|us|him|her|it|them|on|right|\w+ly))?|close|near|and) by\Z"
)
_WORD = re.compile(r"[^\W_]+(?:['.-][^\W_]+)*")


def is_cut_off(text: str) -> bool:
    """Return whether the text ends in mid-sentence. Only its end counts, as a sentence may span several lines."""
    *earlier, last = _WORD.findall(text.replace("’", "'")) or [""]
    if re.search(r",\s*[.!?]\s*\Z", text) or _NEVER_LAST.fullmatch(last):
        return True
    if last == "by":
        return not _ENDS_WELL_ON_BY.search(" ".join([*earlier[-3:], last]).lower())
    return bool(_PREPOSITION.fullmatch(last)) and not any(_STRANDS.fullmatch(word.lower()) for word in earlier)
