"""The column `teacher_prompt`, which shows a teacher more than the student: instructions, examples or the answer."""

from grpo.data.chat import PromptBuilder
from grpo.data.images import images_of
from grpo.data.messages import has_prefill, is_message, parts_of, text_of
from grpo.errors import InputError
from grpo.readers.image_values import is_image_part
from grpo.types import Example, Ids, Images, Messages, Prompt, Row

COLUMN = "teacher_prompt"


def given_prompt(example: Example) -> Prompt | None:
    given = example.row.get(COLUMN)
    if given is None or given == "":
        return None
    if not _is_text_prompt(given):
        raise InputError(f"{example.location}: '{COLUMN}' must be text, or messages of text: {given!r:.80}")
    return given


def teacher_prompt_of(example: Example, shown: Row, prompts: PromptBuilder) -> tuple[Ids, Images] | None:
    """Return the tokens and images of the teacher's prompt, or None if the row has none.

    `shown` is the row as the student was prompted with it, which an environment or an agent may have changed.
    """
    prompt = given_prompt(example)
    if prompt is None:
        return None
    if not isinstance(shown["prompt"], str):
        prompt = _in_place_of(shown["prompt"], prompt, question=_question_of(example.row["prompt"]))
    row = shown | {"prompt": prompt}
    token_ids = prompts.encode_row(row)
    return token_ids, prompts.place_images(token_ids, images_of(row))


def _is_text_prompt(value: object) -> bool:
    if not isinstance(value, list):
        return isinstance(value, str)
    are_messages = bool(value) and all(map(is_message, value))
    return are_messages and not any(is_image_part(part) for message in value for part in parts_of(message))


def _in_place_of(shown: Messages, given: Prompt, question: str) -> Messages:
    """Replace the question by a text, or all messages by others. Images, and what was added to the question, stay."""
    own_index = _question_index(shown)
    messages = shown if isinstance(given, str) else given
    if has_prefill(shown) and not has_prefill(messages):  # the student's tokens go on from it
        messages = [*messages, shown[-1]]
    index = _question_index(messages)
    text = given if isinstance(given, str) else text_of(messages[index])
    own_text = text_of(shown[own_index])
    if question and question in own_text:
        text = own_text.replace(question, text, 1)
    elif own_text:
        text = f"{text}\n\n{own_text}"
    images = list(filter(is_image_part, parts_of(shown[own_index])))
    content = [*images, {"type": "text", "text": text}] if images else text
    return [*messages[:index], messages[index] | {"content": content}, *messages[index + 1 :]]


def _question_of(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else text_of(prompt[_question_index(prompt)])


def _question_index(messages: Messages) -> int:
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    return users[-1] if users else len(messages) - 1
