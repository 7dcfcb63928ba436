"""A table in place of a language model that can translate."""

import re

from grpo.data.task import FoundLine


class TableModel:
    """A `TextModel` that knows some translations of each source.

    An earlier one is a little likelier than a later one, and one with "ana" in it, as in "Ghana", far less likely.
    """

    def __init__(self, translations):
        self.translations = translations
        self.searches = []  # the source and the beams of each request
        self.judged = []

    def search_lines(self, requests, beams):
        found = []
        for request in requests:
            source = re.findall(r"\n\w+: (.*)\n", request.prompt)[-1]
            self.searches.append((source, beams))
            texts = self.translations.get(source, [])
            found.append([FoundLine(text, 0, 0) for text in texts if request.measure(text) == request.length])
        return found

    def logprobs(self, texts):
        return [self._logprobs(*pieces[1:]) for pieces in texts]

    def _logprobs(self, words, _end, *back):
        if not back:
            return [0, 0]
        words = words.strip()
        self.judged.append(words)
        ranks = [texts.index(words) for texts in self.translations.values() if words in texts]
        return [-20 if "ana" in words else -min(ranks, default=50) / 100, 0, 0, 0]
