"""`grpo generate` on whole songs, with a stand-in for a model that can translate."""

import json
import math
import sys
from functools import partial
from pathlib import Path

import pytest

from grpo.config.commands import GenerateOptions
from grpo.inference import generator
from grpo.inference.model import LoadedModel
from grpo.inference.whole_text import default_task
from grpo.types import Group, Rollout
from grpo_rewards import lyrics, lyrics_lines
from grpo_rewards.lyrics import sung
from tests.support.launch import grpo, slow
from tests.support.tiny import save_model, write_rows
from tests.support.translator import TableModel

SONG = "[ti:Song]\n[Chorus]\n[00:01.82]回家\n[00:04.91]月光 (x2)\n\n  Oh yeah\n[00:09.00]\n[00:11.00][00:20.00]回家！\n"
TRANSLATED = SONG.replace("回家！", "回家").replace("回家", "go home").replace("月光", "moonlight")
INTO_ENGLISH = ["--fill_columns", "type=zh_to_en"]
PLAIN = {"回家": [["go home"]], "月光": [["moonlight"]], "回家\n月光": [["go home\nmoonlight"]]}


def a_model_that_replies(replies):
    """Each lyric has two lists of replies: those that are drawn, and perhaps those that only a search finds."""

    def complete(self, examples, spec, score=list):
        groups = []
        for example in examples.values():
            is_plain_text = isinstance(example.row["prompt"], str)
            assert not is_plain_text or spec.params.stop_strings.texts == ("\n",)
            print("prompted as", "text" if is_plain_text else "chat", file=sys.stderr)
            written = (lyrics_lines if is_plain_text else lyrics).completion
            turns = [[{"role": "assistant", "content": written(text)}] for text in replies[example.row["lyric"]][0]]
            groups.append(Group(example, [Rollout((), (), (), (), turn, "stop", 0) for turn in turns]))
        return score(groups)

    LoadedModel.complete = complete
    generator.LoadedTextModel = lambda _: TableModel({lyric: texts[-1] for lyric, texts in replies.items()})
    sung.cosines = lambda texts, _: [0.9 - len(text) / 1000 for text in texts]


@pytest.fixture
def translate(tmp_path):
    model = save_model(tmp_path / "model")

    def run(*flags, replies=PLAIN, task="lyrics_lines", **options):
        if task:
            (tmp_path / "model" / "task.json").write_text(json.dumps({"prepare": task}))
        faults = [partial(a_model_that_replies, replies)]
        return grpo(tmp_path, "generate", "--model", model, *flags, faults=faults, **options)

    return run


@pytest.mark.launches
@pytest.mark.parametrize(
    ("task", "suffix", "encoding", "newline", "flags"),
    [
        ("lyrics_lines", "lrc", "utf-8", "\n", []),
        ("lyrics_lines", "txt", "utf-16", "\r\n", []),
        ("lyrics", "lrc", "gb18030", "\r\n", ["--data_encoding", "gb18030", *INTO_ENGLISH]),
        ("lyrics_singable", "txt", "utf-8", "\n", ["--whole", *INTO_ENGLISH]),
    ],
)
def test_a_song_keeps_its_stamps_tags_and_layout(translate, tmp_path, task, suffix, encoding, newline, flags):
    source, output = tmp_path / f"song.{suffix}", tmp_path / "new" / f"song.en.{suffix}"
    source.write_text(SONG, encoding, newline=newline)
    command = ["--input", source, "--output", output, *flags]
    replies = PLAIN | {"回家\n月光": [["go home\nmoonlight"]], "回家": [["go home"], ["come back"]]}
    assert "3 of 3 lines fit." in translate(*command, task=task, replies=replies, ranks=2).err
    assert output.read_bytes().decode("utf-8-sig") == TRANSLATED.replace("\n", newline)
    assert "exists already" in translate(*command, task=task, code=2).err


@pytest.mark.launches
def test_a_text_file_is_a_song_unless_the_output_is_a_file_of_rows(translate, tmp_path):
    (tmp_path / "lines.txt").write_text("回家\n月光\n", "utf-8")
    translate("--input", tmp_path / "lines.txt", "--output", tmp_path / "out.jsonl", task="lyrics")
    assert [json.loads(line)["result"] for line in (tmp_path / "out.jsonl").open()] == ["go home", "moonlight"]
    translate("--input", tmp_path / "lines.txt", "--output", tmp_path / "out.txt", task="lyrics")
    assert (tmp_path / "out.txt").read_text("utf-8") == "go home\nmoonlight\n"


@pytest.mark.smoke
@pytest.mark.launches
def test_best_searches_line_by_line_and_marks_what_still_misses(translate):
    replies = {
        "回家": [["go home"]],
        "我想你": [["miss you"], ["miss you oh", "banana", "I miss you"]],
        "风": [["the wind"]],
        "山": [[""]],
    }
    ranks = translate("--prompt", "回家\n我想你\n风\n山\n回家", "--best", replies=replies)
    assert ranks.out == "go home\nI miss you\nthe wind\n山\ngo home\n"
    assert "  3/3   I miss you\n  2/1   the wind  <- misses\n  0/1   山  <- not translated\n" in ranks.err


@pytest.mark.launches
def test_a_stanza_that_comes_back_with_other_lines_is_translated_line_by_line(translate):
    replies = PLAIN | {"回家\n月光": [["go home in the moonlight"]]}
    assert (
        translate("--prompt", "[Intro]\n回家\n月光", replies=replies, task="lyrics").out
        == "[Intro]\ngo home\nmoonlight\n"
    )


@pytest.mark.launches
def test_best_searches_rows_for_their_own_targets_and_script(translate, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"lyric": "wind", "syllables": 3}, {"lyric": "rain"}])
    replies = {"wind": [["风"], ["风风风", "大风", "起风了"]], "rain": [["雨"]]}
    flags = ["--input", rows, "--best", "--fill_columns", "script=traditional"]
    ranks = translate(*flags, replies=replies)
    assert ranks.out == "起風了\n雨\n"
    translate(*flags, "--output", tmp_path / "out.jsonl", replies=replies, task="lyrics")
    first = json.loads((tmp_path / "out.jsonl").read_text("utf-8").splitlines()[0])
    assert (first["completion"], first["score"]) == (lyrics.completion("起風了"), pytest.approx(math.exp(-0.02)))


@pytest.mark.launches
def test_a_mixed_line_is_translated_and_a_line_left_alone_is_reported(translate):
    replies = PLAIN | {"想你 oh my baby": [["miss you, oh my baby"]], "回家？": [["go home?"]]}
    ranks = translate("--prompt", "回家\n想你 oh my baby\n사랑해\n(回家)\n回家？", replies=replies)
    assert ranks.out == "go home\nmiss you, oh my baby\n사랑해\n(go home)\ngo home?\n"
    assert "사랑해  <- left as it is" in ranks.err


@pytest.mark.launches
def test_the_plain_lyric_tasks_take_each_stanzas_direction(translate):
    ranks = translate("--prompt", "回家\n\nmoon", "--best", replies=PLAIN | {"moon": [["月"]]}, task="lyrics")
    assert ranks.out == "go home\n\n月\n"


@pytest.mark.launches
def test_a_song_takes_the_counts_that_are_given(translate):
    flags, replies = ["--prompt", "回家", "--best", "--fill_columns"], {"回家": [["go home"], ["I go home"]]}
    assert translate(*flags, "syllables=3", replies=replies).out == "I go home\n"
    assert "has 2 number(s), and the song has 1" in translate(*flags, "syllables=3 4", code=2).err


@pytest.mark.launches
def test_a_model_with_no_task_translates_a_song_and_revises_a_draft(translate, tmp_path):
    song, output, draft = (tmp_path / name for name in ("song.lrc", "song.en.lrc", "draft.txt"))
    song.write_text(SONG, "utf-8")
    translate("--input", song, "--output", output, "--best", task=None)
    assert output.read_text("utf-8") == TRANSLATED
    draft.write_text("?\nmoon glow\n?\n?\n", "utf-16")
    ranks = translate("--input", song, "--draft", draft, task=None, ranks=2)
    assert ranks.out == TRANSLATED.replace("moonlight", "moon glow") and "or: moonlight" in ranks.err
    assert "as --draft" in translate("--input", song, "--draft", tmp_path / "lost.txt", task=None, code=2).err


@pytest.mark.launches
def test_a_model_that_cannot_translate_is_said_to(tmp_path, tiny_model):
    (song := tmp_path / "song.lrc").write_text(SONG, "utf-8")
    command = ["generate", "--model", tiny_model, "--input", song, "--max_completion_length", 4]
    ranks = grpo(tmp_path, *command, "--whole")
    assert ranks.out == SONG and "Warning: 3 of 3 lines are not translated." in ranks.err
    assert "the lines above may be nonsense" in grpo(tmp_path, *command, "--best").err


@pytest.mark.parametrize(
    ("flags", "is_song"),
    [
        ({"input": "a.lrc", "best": True}, True), ({"input": "a.SRT", "output": "b.srt"}, True),
        ({"input": "a.txt", "whole": True}, True), ({"prompt": "a", "alternatives": 2}, True),
        ({"input": "a.lrc"}, False), ({"input": "a.lrc", "output": "b.jsonl", "best": True}, False),
        ({"input": "a.lrc", "best": True, "rewards": ["a.py:b"]}, False), ({"input": "a.txt", "best": True}, False),
        ({"input": "a.lrc", "output": "b.lrc", "raw": True}, False),
    ],
)  # fmt: skip
def test_a_model_with_no_task_completes_lines_unless_the_flags_ask_for_a_song(flags, is_song):
    assert bool(default_task(GenerateOptions(model="a", **flags))) == is_song


@pytest.mark.launches
def test_eval_scores_a_songs_translation_without_a_model(tmp_path):
    song, draft = tmp_path / "song.lrc", tmp_path / "draft.lrc"
    song.write_text(SONG, "utf-8")
    draft.write_text(TRANSLATED.replace("moonlight", "the moonlight"), "utf-8")
    command, faults = ["eval", "--data", song, "--translations", draft], [partial(a_model_that_replies, {})]
    assert "  3/2   the moonlight  <- meaning 0.81, misses\n" in grpo(tmp_path, *command, faults=faults).out
    assert "--max_rows would have no effect" in grpo(tmp_path, *command, "--max_rows", 1, code=2).err


@pytest.mark.parametrize(
    ("source", "output", "is_song"),
    [
        ("a.lrc", "b.txt", True), ("a.LRC", None, True), ("a.lrc", "b.jsonl", False),
        ("a.txt", "b.zh", True), ("a.txt", "b.lrc", True), ("a.jsonl", "b.lrc", False),
        ("a.srt", "b.srt", True), ("a.vtt", None, True), ("a.cho", "b.cho", True), ("a.chordpro", None, True),
        (None, "b.lrc", True), (None, "b.txt", True), (None, "b.jsonl", False),
    ],
)  # fmt: skip
def test_which_files_are_songs(source, output, is_song):
    paths = [name and Path(name) for name in (source, output)]
    assert [task.is_whole_text("回家", *paths) for task in (lyrics, lyrics_lines)] == [is_song, is_song]


@pytest.mark.launches
def test_best_chooses_by_the_rewards_that_are_named(translate, tmp_path):
    (tmp_path / "mine.py").write_text("def odd(completions): return [float('ana' in text) for text in completions]")
    flags = ["--prompt", "回家", "--best", "--rewards", f"{tmp_path}/mine.py:odd"]
    assert translate(*flags, replies={"回家": [["go home"], ["homeward", "Ghana"]]}).out == "Ghana\n"


@pytest.mark.launches
@pytest.mark.parametrize("task", ["lyrics_counted", slow("lyrics_stanzas"), slow("lyrics_few_shot")])
def test_a_model_whose_task_is_gone_still_translates_and_is_evaluated(translate, tmp_path, task):
    ranks = translate("--prompt", "回家", "--best", task=task)
    assert ranks.out == "go home\n" and f"{task}, is gone. lyrics_by_example takes its place" in ranks.err
    assert "prompted as text" in ranks.err
    rows = write_rows(tmp_path / "rows.jsonl", [{"type": "zh_to_en", "lyric": "回家", "target_lyric": "go home"}])
    command = ["--model", tmp_path / "model", "--data", rows, "--rewards", "chrf"]
    grpo(tmp_path, "eval", *command, "--output", tmp_path / "eval.json", faults=[partial(a_model_that_replies, PLAIN)])
    assert "is gone. Name lyrics_by_example" in grpo(tmp_path, "train", *command, "--prepare", task, code=2).err


@pytest.mark.launches
def test_best_draws_again_while_a_task_of_ones_own_says_that_a_row_misses(tmp_path, tiny_model):
    (tmp_path / "task.py").write_text(MISSING_TASK)
    command = ["generate", "--model", tiny_model, "--prepare", f"{tmp_path}/task.py:Task", "--prompt", "a"]
    greedy, best = (grpo(tmp_path, *command, "--max_completion_length", 1, *flags).out for flags in ([], ["--best"]))
    assert best.strip().isalpha() and not greedy.strip().isalpha()


MISSING_TASK = """
class Task:
    reference_free_rewards = [lambda completions: [float(not text) for text in completions]]

    def __call__(self, row):
        return row

    def misses(self, completion, row):
        return not completion.isalpha()
"""


OWN_TASK = """
class Parts:
    def __call__(self, row):
        return {"prompt": row["line"]}

    def is_whole_text(self, text, source, output):
        return "|" in text

    def complete_text(self, text, columns, draw, retries):
        drawn = draw([{"line": line} for line in text.split("|")], 0)
        return f"{len(drawn)} parts, {retries} retries, {columns}", [f"scores {[results[0][1] for results in drawn]}"]

    def score_text(self, text, columns, result):
        return [f"{text.count('|')} bars against {result.count('|')}"]
"""


@pytest.mark.launches
def test_a_task_of_ones_own_takes_whole_texts(tmp_path, tiny_model):
    (tmp_path / "task.py").write_text(OWN_TASK)
    command = ["generate", "--model", tiny_model, "--prepare", f"{tmp_path}/task.py:Parts", "--prompt", "a|b"]
    ranks = grpo(tmp_path, *command, "--max_completion_length", 2, "--fill_columns", "key=C")
    assert ranks.out == "2 parts, 0 retries, {'key': 'C'}\n" and "scores [0.0, 0.0]" in ranks.err
    assert "has no parameter 'alternatives'" in grpo(tmp_path, *command, "--alternatives", 1, code=2).err


@pytest.mark.launches
def test_a_task_of_ones_own_scores_whole_texts(tmp_path):
    (tmp_path / "task.py").write_text(OWN_TASK + "def plain(row): return row")
    (tmp_path / "text").write_text("a|b|c")
    (tmp_path / "result").write_text("d|e")
    command = ["eval", "--whole", "--data", tmp_path / "text", "--translations", tmp_path / "result", "--prepare"]
    assert grpo(tmp_path, *command, f"{tmp_path}/task.py:Parts").out.endswith("\n2 bars against 1\n")
    assert "has no score_text" in grpo(tmp_path, *command, f"{tmp_path}/task.py:plain", code=2).err
