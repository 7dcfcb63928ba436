"""The forms in which rows bring images, and those that are refused."""

import base64
import io
import json
import pickle
import shutil
import tracemalloc

import datasets
import numpy as np
import pytest
from PIL import Image, ImageCms
from PIL import ImageFile as PillowFile
from transformers import LlamaForSequenceClassification

from grpo.config.files import read_settings
from grpo.config.recipe import Config
from grpo.data.chat import PromptBuilder
from grpo.data.dataset import load_data
from grpo.data.images import images_of
from grpo.errors import InputError
from grpo.flags import parse
from grpo.images.files import ImageFile
from grpo.model.loading import open_model
from grpo.model.vision.image_processor import read_processor, write_processor
from grpo.rollout.episodes import written_group
from grpo.rollout.rewards import Scorer
from tests.support.launch import ALONE
from tests.support.tiny import make_lm, save_model, write_rows
from tests.support.vision_models import IDS, picture, save_vlm

CLEAN = picture(0)
QUESTION = [{"role": "user", "content": "what?"}]


def saved_as(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def in_parts(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "what?"}]}]


@pytest.fixture
def load(saved):
    def load(data, model=None, **settings):
        config = Config(model="m", data=data, **settings)
        prompts = PromptBuilder(open_model(model or saved()), settings=config)
        return load_data(config, prompts, ALONE), prompts

    return load


def shown(data, prompts, index=0):
    row = data.example(index).row
    return prompts.tokenizer.decode(prompts.encode_row(row)), [file.decode().tobytes() for file in images_of(row)]


def every_form(folder):
    CLEAN.save(path := folder / "sub" / "a b.png")
    content, url = path.read_bytes(), "data:image/png;base64," + base64.b64encode(path.read_bytes()).decode()
    for image in (
        CLEAN,
        Image.open(path),
        content,
        str(path),
        path,
        path.as_uri(),
        url,
        {"bytes": content, "path": "x"},
    ):
        yield [{"prompt": QUESTION, "image": image}], {}
    yield [{"prompt": in_parts({"type": "image"}), "images": [CLEAN], "image": None}], {}
    yield [{"prompt": [{"role": "user", "content": "<image>what?"}], "images": [{"path": str(path)}]}], {}
    yield [{"prompt": in_parts({"type": "image", "image": CLEAN, "text": None})}], {}
    yield [{"prompt": in_parts({"type": "image_url", "image_url": {"url": url}})}], {}
    yield [{"prompt": "<s>u<image>what?</s><s>a", "image": CLEAN}], {}
    yield [{"image": content}], {"prepare": lambda row: {"prompt": in_parts({"type": "image", "image": row["image"]})}}
    yield [{"image": content}], {"prepare": lambda row: {"prompt": QUESTION, "image": row["image"].convert("RGB")}}
    yield write_rows(folder / "a.jsonl", [{"prompt": QUESTION, "image": "sub/a b.png"}]), {}
    yield write_rows(folder / "sub" / "a.jsonl", [{"prompt": in_parts({"type": "image", "path": "a b.png"})}]), {}
    (folder / "a.csv").write_text("Question;Image\nwhat?;sub\\a b.png\n")
    yield str(folder / "a.csv"), {"dataset_prompt_column": "question"}
    (folder / "b.csv").write_text('question,photos\nwhat?,"[""sub/a b.png""]"\n')
    yield str(folder / "b.csv"), {"dataset_prompt_column": "question", "columns": {"images": "photos"}}
    for column in ({"image": CLEAN}, {"images": [CLEAN]}):
        yield (dataset := datasets.Dataset.from_list([{"prompt": QUESTION} | column])), {}
    dataset.to_parquet(folder / "a.parquet")
    yield str(folder / "a.parquet"), {}
    dataset.save_to_disk(folder / "saved")
    yield str(folder / "saved"), {}
    yield dataset.to_iterable_dataset(), {"max_steps": 1}


def test_every_form_gives_the_same_prompt_and_pixels(load, tmp_path):
    (tmp_path / "sub").mkdir()
    text = "<s>u<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>what?</s><s>a"
    for data, settings in every_form(tmp_path):
        assert shown(*load(data, **settings)) == (text, [CLEAN.tobytes()]), (data, settings)


def as_people_have_them():
    grey = CLEAN.convert("L")
    for orientation, turn in {3: "ROTATE_180", 6: "ROTATE_90", 8: "ROTATE_270", 5: "TRANSPOSE"}.items():
        (exif := Image.Exif())[0x0112] = orientation
        turned = CLEAN.transpose(Image.Transpose[turn])
        yield saved_as(turned, exif=exif), CLEAN, 0
        yield saved_as(turned, "TIFF", exif=exif), CLEAN, 0
        yield saved_as(turned, "JPEG", exif=exif, quality=100, subsampling=0), CLEAN, 4
    yield saved_as(CLEAN.convert("CMYK"), "JPEG", quality=100, subsampling=0), CLEAN, 4
    yield saved_as(CLEAN, "WEBP", lossless=True), CLEAN, 0
    yield saved_as(CLEAN, "MPO", quality=100, subsampling=0, save_all=True, append_images=[picture(1)]), CLEAN, 4
    yield saved_as(CLEAN, icc_profile=ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()), CLEAN, 0
    for kind in ("PNG", "TIFF", "PPM"):
        yield saved_as(Image.fromarray(np.asarray(grey).astype(np.uint16) * 257), kind), grey, 0
    yield saved_as(grey), grey, 0
    yield saved_as(grey.convert("LA")), grey, 0
    (cut_out := CLEAN.convert("RGBA")).paste((0, 0, 0, 0), (0, 0, 8, 8))
    (on_white := CLEAN.copy()).paste("white", (0, 0, 8, 8))
    yield saved_as(cut_out), on_white, 0
    yield saved_as(Image.new("P", (4, 4), 0), "GIF", transparency=0), Image.new("RGB", (4, 4), "white"), 0


def test_photos_as_people_have_them_give_the_clean_pixels():
    for number, (content, clean, tolerance) in enumerate(as_people_have_them()):
        for given in (content, Image.open(io.BytesIO(content))):
            file = ImageFile.of(given)
            assert file.size == file.open().size == clean.size, number
            for image in (file.decode(), file.open(), pickle.loads(pickle.dumps(file.open()))):
                assert np.abs(np.asarray(image, int) - np.asarray(clean.convert("RGB"))).max() <= tolerance, number


BAD_ROWS = {
    "There is no image file .*gone.png": {"image": "gone.png"},
    "is broken": {"image": saved_as(picture(0, (200, 200)), "JPEG")[:-600]},
    "is in none of the formats": {"image": b"<html>404</html>"},
    "is given as a URL, and none is fetched": {"image": "http://127.0.0.1:9/a.png"},
    "has several frames": {"image": saved_as(CLEAN, "GIF", save_all=True, append_images=[picture(1)])},
    "holds floats": {"image": Image.new("F", (4, 4))},
    "must be a path.*not 3": {"image": 3},
    "video is not supported": {"video": "a.mp4"},
    "audio is not supported": {"audio": {"bytes": b"1"}},
    "holds video": {"prompt": in_parts({"type": "video", "video": "a.mp4"})},
    "holds audio": {"prompt": in_parts({"type": "input_audio", "input_audio": {}})},
    "has 1 place.* hold 2": {"prompt": in_parts({"type": "image"}), "images": [CLEAN, CLEAN]},
    "has 1 place.* hold 0": {"prompt": in_parts({"type": "image"})},
    "hold different images": {"image": CLEAN, "images": [picture(1)]},
    "counts as rendered.*dataset_prompt_column": {"prompt": "what?", "image": CLEAN},
}


@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_image_names_its_row_and_the_cause(load, cause):
    with pytest.raises(InputError, match=f"row 2: .*{cause}"):
        load([{"prompt": QUESTION, "image": CLEAN}, {"prompt": QUESTION} | BAD_ROWS[cause]])


@pytest.mark.parametrize("side", [9_000, 20_000])  # the second is past Pillow's own limit
def test_a_huge_image_is_refused_without_being_decoded(load, monkeypatch, side):
    column = datasets.Dataset.from_dict({"image": [{"bytes": f"P5 {side} {side} 255 ".encode(), "path": None}]})
    rows = column.cast_column("image", datasets.Image()).add_column("prompt", [QUESTION])
    monkeypatch.setattr(PillowFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(InputError, match="row 1: The image has more than 80,000,000 pixels"):
        load(rows)


def test_a_long_prompt_is_left_out_whole(load):
    data, _ = load([{"prompt": QUESTION, "images": [CLEAN] * count} for count in (1, 3)], max_prompt_length=20)
    assert len(data.table) == 1 and "1 over max_prompt_length" in data.notes[0]


def test_a_users_text_never_becomes_an_images_token(load):
    data, prompts = load([{"prompt": in_parts({"type": "image", "image": CLEAN}, {"type": "text", "text": "<image>"})}])
    assert prompts.encode_row(data.example(0).row).count(IDS["<image>"]) == 4


def test_rows_that_differ_only_in_their_images_can_be_split_and_equal_ones_stay_together(load):
    data, _ = load([{"prompt": QUESTION, "image": picture(n // 2), "n": n // 2} for n in range(20)], eval_fraction=0.3)
    trained = {data.example(index).row["n"] for index in range(len(data.train_indices))}
    assert len(data.held_out) == 6 and trained.isdisjoint(example.row["n"] for example in data.held_out)


def test_embedded_images_are_not_held_in_memory(load):
    noise = np.random.RandomState(0)
    rows = (
        {"prompt": QUESTION, "image": saved_as(Image.fromarray(noise.randint(0, 256, (256, 256), np.uint8)))}
        for _ in range(100)
    )
    load([{"prompt": QUESTION, "image": CLEAN}])
    tracemalloc.start()
    data, _ = load(rows, eval_fraction=0.5)
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 100 * 256 * 256 / 4
    assert pickle.loads(pickle.dumps(data.held_out[0])).row["image"].decode().size == (256, 256)


def test_rewards_get_pil_images_that_are_decoded_only_on_use(load, monkeypatch):
    data, prompts = load([{"prompt": QUESTION, "image": saved_as(CLEAN.convert("RGBA"))}])
    group, given = written_group(data.example(0), "a", prompts, size=2), {}
    with monkeypatch.context() as patch:
        patch.setattr("grpo.images.decoding.decode", lambda _: pytest.fail("it was decoded"))
        Scorer([lambda completions, **columns: given.update(columns) or [0, 0]], None, prompts.tokenizer).score(
            [group], 0
        )
    given["image"][0].thumbnail((4, 4))  # each completion has its own
    assert given["image"][1].tobytes() == given["prompts"][0][0]["content"][0]["image"].tobytes() == CLEAN.tobytes()


def test_a_changed_held_out_image_changes_the_fingerprint(load, tmp_path):
    rows, fingerprints = write_rows(tmp_path / "a.jsonl", [{"prompt": QUESTION, "image": "a.png"}]), []
    for seed in (0, 1, 0):
        picture(seed).save(tmp_path / "a.png")
        fingerprints.append(load([{"prompt": QUESTION}], eval_data=rows)[0].held_out_fingerprint)
    assert fingerprints[0] == fingerprints[2] != fingerprints[1]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ({"pic": {"bytes": b"1", "path": None}}, "[image=pic]"), ({"files": ["a.JPG"]}, "[image=files]"),
        ({"prompt": [{"role": "user", "content": "<image>what?"}]}, "has the tag <image>"),
        ({"prompt": in_parts({"type": "image", "image": picture(1)}), "image": CLEAN}, "images of their own"),
        ({"prompt": [{"role": "user", "content": "<image>what?"}], "image": None}, "has the tag <image>"),
        ({"prompt": in_parts({"type": "image", "image": CLEAN}), "image": CLEAN, "name": "a.png"}, None), ({}, None),
    ],
)  # fmt: skip
def test_an_image_that_the_model_will_not_see_is_a_fault(load, row, warning):
    faults = load([{"prompt": QUESTION} | row])[0].faults
    assert [warning in fault and "row 1" in fault for fault in faults] == ([True] if warning else [])


def test_an_image_for_the_rewards_alone_is_no_fault(load):
    assert not load([{"prompt": QUESTION, "pic": "a.png"}], columns=["other=pic"])[0].faults
    data, _ = load([{"prompt": QUESTION, "image": CLEAN}], columns=["other=image"])
    assert not data.faults and not data.has_images


def test_a_reward_model_that_sees_no_image_is_refused_unless_the_text_is_said_to_do(toy, saved, tmp_path):
    scorer = LlamaForSequenceClassification(make_lm(num_labels=1, pad_token_id=0).config)
    CLEAN.save(tmp_path / "a.png")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": QUESTION, "image": "a.png"}])
    run = toy(model=saved(), data=data, rewards=[folder := save_model(tmp_path / "scorer", scorer)])
    assert "sees only their text. Write a reward function" in run.refusal()
    assert "none of the run's judges" in run.refusal("--text_only_rewards", "judge")
    run.check("--text_only_rewards", folder)


@pytest.mark.parametrize(("column", "value"), [("Image", "python:3.11"), ("images", {"count": 3}), ("audio", "a.wav")])
def test_a_column_that_is_not_for_the_model_can_be_renamed(load, column, value):
    rows, advice = [{"prompt": QUESTION, column: value}], f"other={column.lower()}"
    with pytest.raises(InputError, match=advice):
        load(rows)
    assert load(rows, columns=[advice])[0].example(0).row == {"prompt": QUESTION, "other": value}


def test_a_saved_size_wins_over_qwens_older_keys(load, saved, tmp_path):
    model = shutil.copytree(saved("qwen3_vl"), tmp_path / "model")
    for settings, tokens in [({"max_pixels": 256}, 2), ({"size": {"shortest_edge": 64, "longest_edge": 1024}}, 12)]:
        write_processor(read_processor(model), model, settings)
        data, prompts = load([{"prompt": QUESTION, "image": CLEAN}], str(model))
        assert prompts.encode_row(data.example(0).row).count(IDS["<|image_pad|>"]) == tokens


def test_the_image_flag_may_be_repeated():
    assert parse(["generate", "--image", "a", "--image", "b", "c", "--image", "d"])[1]["image"] == list("abcd")


def test_rarer_files_are_decoded_as_a_viewer_shows_them():
    cases = {
        b"P5 1 1 65535 " + (200).to_bytes(2, "big"): (1, 1, 1),
        saved_as(Image.new("I;16", (1, 1), 300), transparency=300): (255, 255, 255),
        saved_as(Image.new("CMYK", (8, 8), (0, 0, 0, 0)), "JPEG", icc_profile=b"broken" * 30): (255, 255, 255),
    }
    assert [ImageFile.of(content).decode().getpixel((0, 0)) for content in cases] == list(cases.values())


def test_the_processors_template_shows_images_where_the_tokenizers_cannot(load, tmp_path):
    model, rows = save_vlm(tmp_path), [{"prompt": QUESTION, "image": CLEAN}, {"prompt": QUESTION}]
    expected = shown(*load(rows))
    template = tmp_path / "chat_template.jinja"
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.write_text("{{ messages[0].content }}!")
    assert shown(*load(rows, model)) == expected and shown(*load(rows, model), index=1)[0] == "what?!"
    with pytest.raises(InputError, match="has <image> 0 time.*Set chat_template"):
        load(rows, model, chat_template="{{ messages[0].content }}!")
    template.unlink()
    assert shown(*load(rows, model)) == expected


@pytest.mark.parametrize(
    ("settings", "tokens"),
    [({}, 12), ({"max_pixels": 256}, 2), ({"size": {"shortest_edge": 16, "longest_edge": 256}}, 2)],
)
def test_processor_kwargs_have_their_effect(load, saved, settings, tokens):
    data, prompts = load([{"prompt": QUESTION, "image": CLEAN}], saved("qwen3_vl"), processor_kwargs=settings)
    assert prompts.encode_row(data.example(0).row).count(IDS["<|image_pad|>"]) == tokens


def test_the_values_of_a_free_form_setting_keep_their_types_in_a_recipe(tmp_path):
    (tmp_path / "a.yaml").write_text("processor_kwargs: {size: {edge: 512}}\nvllm_engine_kwargs: {eager: false}")
    assert list(read_settings(tmp_path / "a.yaml").values()) == [{"size": {"edge": 512}}, {"eager": False}]


def test_what_cannot_be_honoured_is_refused_or_named(toy, saved, tiny_model, tmp_path, capsys):
    CLEAN.save(tmp_path / "a.png")
    data = write_rows(tmp_path / "a.jsonl", [{"prompt": in_parts({"type": "image", "path": "a.png"})}])
    run, text = toy(model=saved(), data=data), toy("text", model=saved())
    assert "line 1: vLLM cannot be shown images" in run.refusal("--use_vllm", "true")
    assert "line 1: The model has no vision tower" in run.refusal("--model", tiny_model)
    assert "Did you mean 'do_image_splitting'" in run.refusal("--processor_kwargs", "do_image_spliting=false")
    adapted = ["--model", saved("qwen3_vl"), "--lora_rank", "2", "--lora_target_modules", "q_proj"]
    assert "nothing to train in the tower" in run.refusal(*adapted, "--train_vision", "true")
    assert "train_vision needs images" in text.refusal("--train_vision", "true", "--eval_data", data)
    text.check("--processor_kwargs", "do_image_splitting=false")
    assert "processor_kwargs has no effect" in capsys.readouterr().out
