"""A text file is read in the encoding that it was saved in, or is refused. It never comes back garbled."""

import random

import pytest

from grpo.errors import InputError
from grpo.readers.sources import Reader

TEXTS = {
    "fr": ["Où est passé l'été dernier ?", "La fenêtre donne sur la forêt", "Ça m'est égal, garçon"],
    "de": ["Größe und Übermut", "„Der Fluss“ ist schön", "Die Vögel singen früh"],
    "es": ["¿Dónde está el niño?", "Mañana será otro día"],
    "en": ["Don’t go, it’s late", "It costs £5 – “cheap”", "A naïve café"],
    "zh": ["月光照着回家的路", "我想要一些新鲜的鸡蛋", "今天外面下着很大的雨"],
    "zh-Hant": ["月光照著回家的路", "我們一起唱歌跳舞", "今天外面下著很大的雨"],
    "ru": ["Лунный свет освещает дорогу домой", "Сегодня идёт сильный дождь"],
    "el": ["Το φεγγάρι φωτίζει τον δρόμο"],
    "ja": ["月の光が帰り道を照らしている"],
    "ko": ["달빛이 집으로 가는 길을 비춘다"],
    "pl": ["Księżyc oświetla drogę do domu, żółć"],
}


def read(tmp_path, content, **options):
    (tmp_path / "a.txt").write_bytes(content)
    return [row["prompt"] for _, row in Reader(**options).prompts(tmp_path / "a.txt")]


@pytest.mark.parametrize("language", TEXTS)
def test_damaged_utf8_is_refused_at_its_line(tmp_path, language):
    rng = random.Random(language)
    for count in (2, 2, 3, 3, 5, 10, 200):
        content = "\n".join(rng.choices(TEXTS[language], k=count)).encode()
        place = rng.randrange(len(content))
        stray = content[:place] + bytes([rng.randrange(128, 256)]) + content[place:]
        cut = content + rng.choice("é月🌙").encode()[:-1]
        for damaged, line in ((stray, content[:place].count(b"\n") + 1), (cut, count)):
            with pytest.raises(InputError, match=f"line {line} is not valid utf-8 text.*data_encoding"):
                read(tmp_path, damaged)


def test_a_file_that_joins_utf8_and_cp1252_is_refused(tmp_path):
    text = "\n".join(TEXTS["fr"]) + "\n"
    with pytest.raises(InputError, match="line 31 is not valid"):
        read(tmp_path, text.encode() * 10 + text.encode("cp1252") * 40)


@pytest.mark.parametrize(
    ("language", "encoding"),
    [("fr", "cp1252"), ("de", "cp1252"), ("es", "cp1252"), ("en", "cp1252"), ("zh", "gb18030"), ("zh-Hant", "gb18030"),
     ("zh-Hant", "big5"), ("zh", "utf-16"), ("fr", "utf-16-le"), ("ru", "utf-16")],
)  # fmt: skip
def test_whole_files_are_read_however_short(tmp_path, language, encoding):
    for lines in (*([line] for line in TEXTS[language]), TEXTS[language] * 50):
        assert read(tmp_path, "\n".join(lines).encode(encoding)) == lines


@pytest.mark.parametrize(
    ("language", "encoding"),
    [("ru", "cp1251"), ("ru", "koi8-r"), ("el", "cp1253"), ("ja", "shift_jis"), ("ko", "euc-kr"), ("pl", "cp1250")],
)
def test_any_other_encoding_must_be_named(tmp_path, language, encoding):
    content = "\n".join(TEXTS[language]).encode(encoding)
    with pytest.raises(InputError, match="line 1 .*data_encoding"):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding) == TEXTS[language]


def test_cp1252_that_spells_a_utf8_character_by_chance_is_read(tmp_path):
    lines = ["„Das ist groß“", *TEXTS["de"]]
    assert read(tmp_path, "\n".join(lines).encode("cp1252")) == lines
