"""A song's layout, a lyricist's draft and the report, with a table in place of a model."""

import pytest

from grpo_rewards import lyrics_by_example
from grpo_rewards.lyrics import sung
from tests.rewards.test_markup import SRT, VTT
from tests.support.translator import TableModel

REPLIES = {
    "Amazing grace": ["奇异恩典"], "Go home": ["回家"], "You & me": ["你<和>我"], "奇异恩典": ["Amazing grace"],
    "月光": ["moonbeam", "moonlight", "Moonlight!", "moon glow", "the moon shines"], "晚上": ["at dusk", "tonight"],
    "回家": ["go home", "homeward"],
}  # fmt: skip
LRC = "[ti:Song]\n[00:01.50]月光\n[00:04.00]晚上\n\n[01:07.00]回家\n"


def translated(text, replies=REPLIES, best=True, **options):
    def draw(rows, _attempt):
        return [[(text, 0) for text in replies.get(row["lyric"], [])] for row in rows]

    model = TableModel(replies) if best else None
    result, report = lyrics_by_example.complete_text(text, {}, draw, 2, model=model, **options)
    return result, "\n".join(report)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[G]Amazing [C]grace[D]", "[G]奇异恩[C]典[D]"), ("A[G]mazing grace", "奇[G]异恩典"),
        ("奇异恩[C]典 (x2)", "Amazing [C]grace (x2)"), ("奇[G]异[D]恩典", "[G][D]Amazing grace"),
        ("[00:01.00]<00:01.00>Go <00:01.50>home<00:02.00>", "[00:01.00]<00:01.00>回<00:01.50>家<00:02.00>"),
        ("Composed by: Ann\nG    C\n0:12 Go home", "Composed by: Ann\nG    C\n0:12 回家"),
        ("Not [G]known", "Not [G]known"),
        (SRT, SRT.replace("Go home", "回家").replace("You &amp; me", "你<和>我")),
        (VTT, VTT.replace("Go ", "回").replace("home", "家").replace("You &amp; me", "你&lt;和&gt;我")),
    ],
)  # fmt: skip
def test_markup_is_kept_and_a_chord_stays_on_its_syllable(source, expected):
    assert translated(source, best=False)[0] == expected


@pytest.mark.parametrize(
    "layout",
    ["G C\n{}\nD\n{}", "1\n00:00:01,0 --> 00:00:02,0\n{}\n\n2\n00:00:03,0 --> 00:00:04,0\n{}", "0:01\n{}\n0:05\n{}"],
)
def test_lines_rhyme_across_chords_and_cues(layout):
    result, report = translated(layout.format("月光", "晚上"))
    assert result == layout.format("moonlight", "tonight") and "1 of 1 rhymes are kept." in report


@pytest.mark.parametrize(
    "draft",
    [
        LRC.replace("晚上", "by night"), "[00:04.0]by night", "?\nby night\n...", "\n\nby night",
        "月光\nby night\n回家", "1\n00:00:04,000 --> 00:00:06,000\nby night\n",
    ],
)  # fmt: skip
def test_a_drafts_lines_are_kept_and_the_others_rhyme_with_them(draft):
    result, report = translated(LRC, draft=draft)
    assert result == "[ti:Song]\n[00:01.50]moonlight\n[00:04.00]by night\n\n[01:07.00]go home\n"
    assert "  2/2   by night  <- from the draft" in report


@pytest.mark.parametrize("draft", ["[00:05.00]by night", "by night", "晚上\nby night\n?", "a\nb\nc\nd"])
def test_a_draft_that_does_not_line_up_is_refused(draft):
    with pytest.raises(ValueError, match=r"Line 1 of the draft, .* Copy the song"):
        translated(LRC, draft=draft)


@pytest.mark.parametrize(
    ("song", "draft"),
    [
        ("[Verse]\n月光\n晚上\n回家", "?\nby night"),
        ("00:01.0 --> 00:02.0\n月光\n晚上", "00:01.0 --> 00:02.0\nby night"),
    ],
)
def test_a_draft_that_may_mean_either_of_two_lines_is_refused(song, draft):
    with pytest.raises(ValueError, match="does not stand where"):
        translated(song, draft=draft)


@pytest.mark.parametrize("draft", ["[00:01.00]go home", "[00:01.00]回家\n[00:01.00]go home", "go home\n?\n?"])
def test_a_draft_may_be_bilingual_or_equal_a_line_that_needs_no_translating(draft):
    song = "[00:01.00]回家\n[00:02.00]go home\n[00:03.00]晚上"
    assert translated(song, draft=draft)[0] == "[00:01.00]go home\n[00:02.00]go home\n[00:03.00]at dusk"


def test_a_word_of_the_other_language_or_a_typeset_mark_is_no_miss():
    assert translated("Baby I love you", draft="Baby 我爱你")[1].endswith("1 of 1 lines fit.")
    assert translated("我爱你", replies={"我爱你": ["I love you…"]})[1].endswith("1 of 1 lines fit.")


def test_a_double_spaced_song_keeps_its_rhymes():
    assert translated("月光\n\n晚上\n\n回家\n\n奇异恩典")[0].startswith("moonlight\n\ntonight")


def test_a_song_with_nothing_to_translate_gets_a_warning():
    report = translated("사랑해요\n보고 싶어")[1]
    assert "Nothing is translated" in report and "Give the counts" not in report


def test_a_drafted_line_stays_even_if_it_misses_or_a_chorus_has_two_versions():
    result, report = translated("回家\n回家\n回家\n(回家)\nOh", draft="?\nI am going home\nback home\n?\nOh yes")
    assert result == "I am going home\nI am going home\nback home\n(I am going home)\nOh yes"
    assert "  5/2   I am going home  <- misses, from the draft" in report and "1 of 4 lines fit." in report


def test_a_rhyme_with_the_draft_wins_over_one_without_it():
    replies = {"月光": ["moonbeam", "moonlight"], "远方": ["far dream"]}
    assert (
        translated("月光\n远方\n晚上", replies=replies, draft="?\n?\nby night")[0] == "moonlight\nfar dream\nby night"
    )


def test_each_line_gets_alternatives_that_differ_and_those_that_fit_come_first():
    report = translated("月光\n\n回家\n月光", draft="?\nback home\n?", alternatives=3)[1]
    assert report.splitlines()[:-1] == [
        "  2/2   moonbeam", "  2/2     or: moonlight", "  2/2     or: moon glow",
        "  3/2     or: the moon shines  <- misses", "  2/2   back home  <- from the draft", "  2/2     or: go home",
        "  2/2     or: homeward", "  2/2   moonbeam",
    ]  # fmt: skip


def test_lines_that_stay_in_the_sources_language_are_counted_in_a_warning():
    replies = {"月光": ["月光"], "晚上": ["夜晚", "in the evening"]}
    result, report = translated("月光\n晚上\n回家\n月光", replies=replies)
    assert result == "月光\nin the evening\n回家\n月光" and "Warning: 3 of 4 lines are not translated." in report
    assert "Warning" not in translated(LRC)[1]


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Le vent se lève sur la mer\nJe pense à toi ce soir", 2), ("La luna canta sobre el río\ny yo te espero", 2),
        ("Der Mond steht über dem Wald\nund du bist nicht bei mir", 2), ("月の光が窓に落ちる\n遠い町", 1),
        ("Go home\n\n달빛이 비친다", 1), ("Луна над рекой", 1), ("月光\n想你 oh my baby", 0),
        ("Ooh la la la\nNa na, c'mon", 0),
        ("'Twas o'er the lea I wander'd\nWi' thee, my bonnie lass", 0),
        ("Café lights are on the avenue tonight\nIt's déjà vu", 0),
    ],
)  # fmt: skip
def test_a_source_in_a_third_language_gets_a_warning(text, count):
    report = translated(text)[1]
    assert f"Warning: {count} line(s) seem to be in neither" in report if count else "neither" not in report


def test_a_draft_is_scored_line_by_line(monkeypatch):
    monkeypatch.setattr(sung, "cosines", lambda texts, _: [0.88 if "moon" in text else 0.46 for text in texts])
    assert lyrics_by_example.score_text(LRC, {}, "moonlight\nin the bath\n?") == [
        "  2/2   moonlight  <- meaning 0.80, does not rhyme",
        "  3/2   in the bath  <- meaning 0.10, misses, does not rhyme",
        "  0/2   回家  <- not translated",
        "1 of 3 lines fit.",
        "0 of 1 rhymes are kept.",
        "Warning: 1 of 3 lines are not translated.",
    ]


def test_without_the_encoder_a_draft_still_gets_its_counts(monkeypatch):
    monkeypatch.setattr(sung, "cosines", lambda *_: __import__("not_installed"))
    first, *_, last = lyrics_by_example.score_text("月光", {}, "moonlight")
    assert first == "  2/2   moonlight" and "Meaning is not scored" in last


def test_a_draft_gets_its_counts_if_the_encoder_cannot_be_downloaded(monkeypatch):
    def offline(*_):
        raise OSError("We couldn't connect to the hub.\nCheck your internet connection.")

    monkeypatch.setattr(sung, "cosines", offline)
    first, *_, last = lyrics_by_example.score_text("月光", {}, "moonlight")
    assert first == "  2/2   moonlight"
    assert last == "Warning: Meaning is not scored, since the encoder cannot be loaded: We couldn't connect to the hub."
