"""A sequence classifier as a reward. Each rank holds a whole copy, so scoring needs no collective."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from grpo.data.messages import map_texts, normalised, without_images
from grpo.errors import InputError, first_line, suggest
from grpo.functions import Function
from grpo.runtime.hardware import DTYPES, local_device
from grpo.specs import Spec
from grpo.types import Prompt, Unscored

ARGUMENTS = ("label", "tokenizer", "precision", "batch_tokens")


class RewardModel:
    """Scores completions with a classifier. Its weights are on the device from its first call until `offload`."""

    def __init__(
        self, model: Any, tokenizer: Any, label: int, batch_tokens: int, chat_template_kwargs: dict[str, Any]
    ) -> None:
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.tokenizer = tokenizer
        self.label = label
        self.batch_tokens = batch_tokens
        self.chat_template_kwargs = chat_template_kwargs
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.config.pad_token_id = tokenizer.pad_token_id  # the classifier scores the last token that is not padding
        self.config.use_cache = False
        special = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(special) or "(?!)")
        self.max_length = getattr(self.config, "max_position_embeddings", None) or math.inf
        if not getattr(self.config, "rope_parameters", None):  # RoBERTa has two positions that it cannot use
            self.max_length = min(self.max_length, tokenizer.model_max_length)

    @property
    def device_bytes(self) -> int:
        """Estimate the device memory for the weights, plus one block's activations for a batch."""
        inner = getattr(self.config, "intermediate_size", 0) or 4 * self.config.hidden_size
        activations = self.batch_tokens * (8 * self.config.hidden_size + 4 * inner) * self.model.dtype.itemsize
        return sum(weight.nbytes for weight in self.model.parameters()) + activations

    def offload(self) -> None:
        self.model.to("cpu")

    def __call__(self, prompts: list[Prompt], completions: list[Prompt]) -> list[float]:
        texts = list(map(self._text, prompts, completions))
        token_ids = {text: self.tokenizer.encode(text, add_special_tokens=False) for text in dict.fromkeys(texts)}
        scores: dict[str, float] = {
            text: Unscored(f"the text has {len(ids)} tokens, and the model takes from 1 to {self.max_length}")
            for text, ids in token_ids.items()
            if not 0 < len(ids) <= self.max_length
        }
        self.model.to(local_device())
        lengths = {text: len(ids) for text, ids in token_ids.items() if text not in scores}
        for batch in self._batches(lengths):
            for text, score in zip(batch, self._score([token_ids[text] for text in batch]), strict=True):
                scores[text] = score if math.isfinite(score) else Unscored(f"it gave {score} in {self.model.dtype}")
        return [scores[text] for text in texts]

    def _text(self, prompt: Any, completion: Any) -> str:
        if isinstance(prompt, str):
            return prompt + self._escape_special_tokens(completion)
        if not self.tokenizer.chat_template:
            raise InputError(
                f"The prompts are messages, and the reward model {self.model.name_or_path} has no chat template. Give "
                "it a `tokenizer` that has one in `args`, or call the model from a reward function of your own."
            )
        messages = map_texts(self._escape_special_tokens, normalised(without_images(prompt + completion)))
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **self.chat_template_kwargs)

    def _escape_special_tokens(self, text: str) -> str:
        """Put a space inside each special token's text, so that a completion cannot forge a turn."""
        return self._special.sub(lambda match: f"{match[0][0]} {match[0][1:]}", text)

    def _batches(self, lengths: dict[str, int]) -> Iterator[list[str]]:
        texts = sorted(lengths, key=lengths.__getitem__, reverse=True)
        while texts:
            size = max(1, self.batch_tokens // lengths[texts[0]])
            yield texts[:size]
            texts = texts[size:]

    @torch.no_grad()
    def _score(self, token_ids: Sequence[list[int]]) -> list[float]:
        inputs = self.tokenizer.pad({"input_ids": token_ids}, padding_side="right", return_tensors="pt")
        return self.model(**inputs.to(self.model.device)).logits[:, self.label].float().tolist()


def load_reward_model(spec: Spec, chat_template_kwargs: dict[str, Any], *, trust_remote_code: bool) -> Function:
    """Load the classifier that `spec` names, or wrap the model object that it holds."""
    model = spec.target
    arguments = spec.arguments or {}
    is_named = isinstance(model, str)
    name = model if is_named else model.config._name_or_path
    unknown = next((key for key in arguments if key not in ARGUMENTS), None)
    if unknown:
        raise InputError(f"A reward model takes the args {ARGUMENTS}, not '{unknown}'.{suggest(unknown, ARGUMENTS)}")
    precision = arguments.get("precision", "auto")
    batch_tokens = arguments.get("batch_tokens", 4096)
    if precision not in ("auto", *DTYPES) or not isinstance(batch_tokens, int):
        raise InputError(f"A reward model's precision is one of {list(DTYPES)}, and its batch_tokens a whole number.")
    tokenizer = arguments.get("tokenizer") or name
    missing = []
    try:
        if isinstance(tokenizer, str):
            tokenizer = AutoTokenizer.from_pretrained(tokenizer, trust_remote_code=trust_remote_code)
        if is_named:
            model, loading = AutoModelForSequenceClassification.from_pretrained(
                name, dtype=DTYPES.get(precision, "auto"), trust_remote_code=trust_remote_code, output_loading_info=True
            )
            missing = sorted(loading["missing_keys"])
    except Exception as error:  # the hub's client and the parsers share no base class
        raise InputError(
            f"Cannot open the reward model '{name}': {first_line(error)}\nGive a folder or a hub name within reach, "
            "which holds its tokenizer too. A function is named as file.py:function."
        ) from None
    if missing:
        raise InputError(f"The reward model '{name}' is no sequence classifier: it has no weights for {missing[0]}.")
    label = _label_index(model.config, arguments.get("label", None if is_named else 0), name)
    scorer = RewardModel(model, tokenizer, label, batch_tokens, chat_template_kwargs)
    return Function(name.rstrip("/").rpartition("/")[2] or type(model).__name__, scorer)


def _label_index(config: Any, label: Any, name: str) -> int:
    if label is None and config.num_labels == 1:
        return 0
    for index, label_name in config.id2label.items():
        if label in (index, label_name):
            return index
    raise InputError(
        f"The reward model '{name}' has the outputs {list(config.id2label.values())}. Choose one as `label` in `args`."
    )
