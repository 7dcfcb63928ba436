"""Find rows that can be read, and that would still train the model on something other than what they mean."""

from grpo.config.shared import SharedSettings
from grpo.data.chat import PromptBuilder
from grpo.data.images import image_left_behind, media_without_a_tower, missing_image
from grpo.data.messages import ends_in_a_whole_answer, has_prefill, is_preamble, last_text, text_of
from grpo.readers.image_values import MEDIA_COLUMNS
from grpo.readers.tables import canonical
from grpo.types import Row

ANSWER_COLUMNS = ("demonstration", "answer", "solution")


class RowFaults:
    """Sees each row of a table, and describes the first that has each kind of fault."""

    def __init__(self, config: SharedSettings, prompts: PromptBuilder) -> None:
        self.config = config
        self.prompts = prompts
        # A column that `columns` gives another name than `image` is thereby meant for the rewards alone.
        renamed = [names for names in config.columns.items() if names[0] not in MEDIA_COLUMNS]
        self._for_rewards = {canonical(name) for names in renamed for name in names}
        self._unseen_image: str | None = None
        self._whole_answer: str | None = None  # the location of the first prompt that ends in one
        self._prefills: set[str] = set()  # these two sets stop growing at two
        self._questions: set[str] = set()

    def note(self, location: str, row: Row, *, is_first: bool) -> None:
        """Look at a prepared row, which may be the first of its source."""
        if has_prefill(row["prompt"]):
            self._note_prefill(location, row)
        if self._unseen_image:
            return
        problem = self._image_problem(row, is_first=is_first)
        if problem:
            self._unseen_image = f"{location}: {problem}"

    def found(self) -> list[str]:
        faults = [self._unseen_image] if self._unseen_image else []
        if self._whole_answer and not self._has_one_preamble:
            faults.append(
                f"{self._whole_answer} ends in an assistant's turn that looks like a whole answer, and the model would "
                "go on from it. Move the answer to another column, such as `demonstration`. If it is meant as a "
                "prefill, set `chat_template_kwargs: {continue_final_message: true}`."
            )
        return faults

    @property
    def _has_one_preamble(self) -> bool:
        """Whether different questions all have one prefill, such as "Let me think.", which answers none of them."""
        return len(self._prefills) == 1 and len(self._questions) > 1 and all(map(is_preamble, self._prefills))

    def _note_prefill(self, location: str, row: Row) -> None:
        prefill = text_of(row["prompt"][-1]).strip()
        if len(self._prefills) < 2:
            self._prefills.add(prefill)
        if len(self._questions) < 2:
            self._questions.add(last_text(row["prompt"]))
        if self._whole_answer:
            return
        answers = [str(row[name]).strip() for name in ANSWER_COLUMNS if row.get(name) not in (None, "")]
        if (prefill in answers or ends_in_a_whole_answer(row["prompt"])) and not self.prompts.asks_to_continue(row):
            self._whole_answer = location

    def _image_problem(self, row: Row, *, is_first: bool) -> str | None:
        if not self.prompts.has_tower:
            return media_without_a_tower(row, self._for_rewards)
        if self.config.prepare is None:  # `prepare` may have made the prompt's images from the column's
            problem = image_left_behind(row)
            if problem:
                return problem
        if self.config.is_multi_turn:  # a tool or `reset` may show the image later
            return None
        return missing_image(row, self._for_rewards, is_first=is_first)
