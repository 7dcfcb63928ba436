"""What is sung of a lyric file, and what is markup."""

import random

import pytest

from grpo_rewards.lyrics.markup import has_stray_markup, lines_of, parse, parse_line
from grpo_rewards.lyrics.song import Song

SRT = """1
00:00:01,000 --> 00:00:04,000
{\\an8}<i>♪ Go home ♪</i>

2
00:00:05,000 --> 00:00:08,500 X1:40 X2:600
- <font color="#ffff00">1999</font>
- You &amp; me
"""
VTT = """WEBVTT - A song
Kind: captions

STYLE
::cue { color: yellow }

NOTE the first verse
is sung softly

opening
00:01.000 --> 00:04.000 align:start
<v Ann>Go <00:00:02.000><c.loud>home</c>

00:05.000 --> 00:08.500
1999
You &amp; me
"""


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("[00:01.82][01:10.5] Go home ", "Go home"), ("[1:02]<00:01.20>Go <00:01.90>home<00:02.50>", "Go home"),
        ("[Chorus]", ""), ("[Verse 1: Ann]", ""), ("(Pre-Chorus x2)", ""), ("Verse 2:", ""), ("CHORUS", ""),
        ("【副歌】", ""), ("副歌：回家", "回家"), ("[00:00.00]作词 : 某人", ""), ("[al:Live [2020]]", ""),
        ("[00:09.00]", ""), ("Go home (x2)", "Go home"), ("(go home)", "(go home)"),
        ("Bridge", ""), ("Pre-Chorus", ""), ("副歌", ""), ("Chorus x2", ""), ("Verse One:", ""), ("(Guitar solo)", ""),
        ("(Repeat Chorus)", ""), ("词曲：某人", ""), ("演唱：某人", ""), ("Lyrics by: Ann", ""), ("男：回家", "回家"),
        ("Hold me x2", "Hold me"), ("[Verse: Tom] I love you [x2]", "I love you"), ("Solo", "Solo"),
        ("Bridge over the river", "Bridge over the river"), ("Meet me at 7:30", "Meet me at 7:30"),
        ("[G]Amazing [C]grace", "Amazing grace"), ("A[G7]maz[D/F#]ing [Cmaj7] grace[N.C.]", "Amazing grace"),
        ("[G]奇异[Am]恩典", "奇异恩典"), ("G    Em7   D/F#", ""), ("| Am | F#m7b5 | Csus4 | x2", ""), ("[G] [C]", ""),
        ("Intro: G C D", ""), ("Capo 2", ""), ("Key: G", ""), ("{title: Song}", ""), ("Am I blue", "Am I blue"),
        ("A Bad Dad", "A Bad Dad"), ("Go [far] home", "Go [far] home"), ("<i>Go</i> <b>home</b>", "Go home"),
        ("Composed by: Ann", ""), ("Words and music by: Ann", ""), ("[00:02.00]混音 : 某人", ""),
        ("作词 Lyricist：某人", ""), ("Mixing Engineer: Ann", ""), ("录音棚：某地", ""),
        ("母带工程师：某人", ""), ("Music is my life", "Music is my life"),
        ("Written by the stars", "Written by the stars"), ("她说：回家", "她说：回家"), ("I <3 you", "I <3 you"),
        ("音乐总监：某人", ""), ("小提琴：某人", ""), ("电吉他：某人", ""), ("作 词：某人", ""), ("Writer(s): Ann", ""),
        ("Executive Producer: Ann", ""), ("Written by John Newton", ""), ("合唱：回家", "回家"), ("Chorus (x2)", ""),
        ("Music: my only friend", "Music: my only friend"), ("Intro G D Em C", ""), ("Capo 2nd fret", ""),
        ("|: G*  Cm(maj7) . . | G6/9 NC :|", ""), ("e|---0---2---|", ""), ("# a comment", ""),
        ("Go [Bm7-5]home", "Go home"), ("I&#8217;m home", "I’m home"),
    ],
)  # fmt: skip
def test_what_is_sung_of_a_line(line, words):
    assert parse_line(line).words == words


@pytest.mark.parametrize("text", [SRT, VTT, SRT.replace("\n", "\r\n"), SRT.replace("\n\n", "\n")])
def test_only_the_text_of_a_cue_is_sung(text):
    assert lines_of(text) == ["Go home", "1999", "You & me"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("00:12 Go home", ["Go home"]), ("0:12 - Go\n1:05 - home", ["Go", "home"]), ("1:02.50回家", ["回家"]),
        ("(0:12) Go home", ["Go home"]), ("0:58\nGo\n1:02\nhome", ["Go", "home"]), ("00:01:12 Go", ["Go"]),
        ("1:01 Go\n1:05 on\n1:09 home", ["Go", "on", "home"]), ("0:01 Go\n7:30pm again", ["Go", "7:30pm again"]),
        ("7:30 comes too soon\nGo home", ["7:30 comes too soon", "Go home"]),
        ("0:12 - 0:15 Go home", ["Go home"]), ("3:00 again\n" * 3, ["3:00 again"] * 3),
    ],
)  # fmt: skip
def test_a_bare_stamp_is_told_from_a_time_that_is_sung(text, words):
    assert lines_of(text) == words


@pytest.mark.parametrize("gap", ["\n \n", "\n\n", " "])
def test_a_cues_text_may_follow_a_blank_line_or_its_times(gap):
    text = f"WEBVTT\n\n00:01.000 --> 00:03.000 align:start{gap}Go\n\nNOTE softly\n\n00:04.000 --> 00:05.000{gap}home\n"
    assert lines_of(text) == ["Go", "home"]


def test_a_title_before_credits_and_an_unknown_role_among_them_are_not_sung():
    text = (
        "[00:00.00]晴天 - 某人\n[00:01.00]作词：某人\n[00:02.00]唢呐：某人\n[00:03.00]混音：某人\n[00:09.00]她说：回家"
    )
    assert lines_of(text) == ["她说：回家"]


def test_a_lyric_is_parted_without_loss():
    rng = random.Random(0)
    pieces = [*"[]()【】 :x2月♪\n\n-", "[00:01.5]", "Chorus", "go", "(x2)", "[ti:", "[G]", "Am", "0:12", " --> ", "<i>"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(12)))
        assert "\n".join(line.before + line.body + line.after for line in parse(text)) == text


def test_chords_in_an_answer_are_stray_unless_the_source_has_them():
    assert has_stray_markup("go [G]home", ["回家"]) and not has_stray_markup("go [G]home", ["回[G]家"])


CUE = "WEBVTT\n\n00:01.000 --> 00:02.000\n"


@pytest.mark.parametrize(
    ("text", "sung"),
    [
        ("{title: Home}\n#from a book\n[G]Far a[*rit.]way, [Lam]far [IV]off", ["Far away, far off"]),
        ("Far a[H7]way, [Cmi7]far [*slow]off", ["Far away, far off"]),
        ("{sot}\nstrum it softly\n{eot}\nFar away\n{start_of_abc: Intro}\nT:Home\n\nGABc dedB\n{end_of_abc}",
         ["Far away"]),
        ("#1 in my heart\nI [Hate] to say", ["#1 in my heart", "I [Hate] to say"]),
        (CUE + "&#9834; Caf&eacute; isn&#x27;t far &notaword; &#9834;", ["Café isn't far &notaword;"]),
        (CUE + "<ruby>长<rt>cháng</rt>亭<rt>tíng</ruby>外", ["长亭外"]),
        ("1\n00:00:01,000 --> 00:00:02,000\n{b}Far{/b} away, {i}far off{/i}", ["Far away, far off"]),
        ("[00:01.00]F: Far away\n[00:02.00] D:Far off\nM: is for the million",
         ["Far away", "Far off", "M: is for the million"]),
        ("@title: Home\n@artist:Ann\nFar away\n@ the corner", ["Far away", "@ the corner"]),
    ],
)  # fmt: skip
def test_each_format_follows_its_own_rules_and_a_translation_keeps_the_markup(text, sung):
    assert lines_of(text) == sung
    assert "\n".join(line.text for line in parse(text)) == text
    song = Song(text, lambda block: "zh_to_en" if "长" in block else "en_to_zh")
    for line in song.lines:
        line.chosen = line.candidate("啦啦啦", 0)
    marks = [piece for line in parse(text) for piece in (line.before, *(mark for _, mark in line.marks), line.after)]
    assert set(lines_of(song.text())) == {"啦啦啦"} and all(piece in song.text() for piece in marks)


CUE = "1\n00:00:01,000 --> 00:00:04,000\n"
LONG_STYLE = "{\\fad(200,200)\\pos(640,680)\\fnSource Han Sans Heavy\\fs48\\c&HFFFFFF&\\3c&H000000&\\bord2\\shad0}"


@pytest.mark.parametrize(
    "text",
    [
        CUE + "# Go home #", CUE + "# Go home", CUE + "♪ Go home ♪ [applause]", CUE + "CHOIR: ♪ Go home ♪",
        CUE + "&lrm;<i>♪ Go home ♪</i>&lrm;", CUE + "🎵 Go home 🎵", CUE + "&gt;&gt; Go home", CUE + "♪♪ Go home ♪♪",
        CUE + LONG_STYLE + "Go home", CUE + "{y:i}<s>Go home</s>", CUE + "♪ ♪ Go home",
        CUE + "Go <ruby>home<rt><c.small>hom</c></rt></ruby>",
        '{comment: %{title} by %{artist}}\n[G]<span color="red">Go</span> <big>home</big>',
        "[00:03.50]v1: Go home", "[00:03.50]F：Go home",
        '{"t":0,"c":[{"tx":"作词: "},{"tx":"某人"}]}\n[00:03.50]Go home',
    ],
)  # fmt: skip
def test_only_the_words_are_sung_and_the_lines_spell_the_file(text):
    assert lines_of(text) == ["Go home"] and "\n".join(line.text for line in parse(text)) == text
