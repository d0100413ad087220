import json

import numpy as np
import pytest
import soundfile

import input_pipeline as ip
from tests.commands import call, error_of, json_of, output_of
from tests.pages import page_of
from tests.stores import config_for, write_store

HOSTILE = '</span><script>alert(1)</script>"><img src=x onerror=a>\x1b]0;x\x07\x1b[2J\u202e'
ESCAPED = r'</span><script>alert(1)</script>"><img src=x onerror=a>\x1b]0;x\x07\x1b[2J\u202e'


def batch_of(recipe, step=0, **settings):
    return ip.build(config_for(recipe=recipe, **settings)).dataset()[step]


def config_file(folder, recipe, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    head = "import numpy as np\nimport input_pipeline as ip\ndef get_config():\n"
    text = f"{head}    config = ip.load_config({recipe!r})\n{body}    return config\n"
    (folder / "config.py").write_text(text)
    return f"--config={folder}/config.py"


# No loop over the steps before the last of these would ever end.
@pytest.mark.parametrize("step", [1, 10**6, 10**17])
def test_any_step_is_listed_from_the_index_and_drawn(tmp_path, step):
    store = write_store(tmp_path / "store", range(20, 60))
    words = ["show", f"--data=s0={store}", "--config.batch.frame_budget=480", f"--step={step}"]
    planned = ip.build(config_for(store, batch__frame_budget=480)).records(step)
    assert json_of(*words)["records"] == planned
    ids = [record["id"] for record in planned]
    assert [line.split()[2] for line in output_of(*words).splitlines()[2:]] == ids
    titles = [card.find("b")[0].text for card in page_of(tmp_path, *words).find("article")]
    assert titles == [f"{row}: {name}" for row, name in enumerate(ids)]


def test_listing_a_step_opens_none_of_its_files(tmp_path):
    line = {"audio_filepath": "gone.wav", "duration": 1.0, "text": "still listed"}
    (tmp_path / "manifest.jsonl").write_text(json.dumps(line))
    code, out, err = call("show", f"--data={tmp_path}/manifest.jsonl")
    assert (code, "still listed" in out, "Bad" in err) == (0, True, False)


def test_markup_and_terminal_escapes_stay_text(tmp_path):
    store = write_store(tmp_path / "<b>\x1b[1m", [9, 9], [HOSTILE] * 2, spk=[HOSTILE] * 2)
    meta = store / "meta.jsonl"
    meta.write_text(meta.read_text().replace('"u1"', json.dumps(HOSTILE)))
    with open(store / "mels.f16", "r+b") as mels:  # So that the id is in the log too.
        mels.seek(-2, 2)
        mels.write(np.float16("nan").tobytes())
    for command in ("plan", "show"):
        words = [command, f"--data={store}"]
        _, out, err = call(*words, f"--out={tmp_path}/page.html")
        page = page_of(tmp_path, *words)
        assert r"<b>\x1b[1m" in page.text
        assert not page.find("img")
        assert not set("\x1b\x07\u202e") & set(out + err + page.text)
    assert ESCAPED in out
    assert ESCAPED in err
    assert page.find("article")[0].facts()["tok"].startswith(f"<en>{ESCAPED}</en>")


def test_a_speech_page_has_each_rows_mel_prior_and_text(tmp_path):
    store = write_store(tmp_path / "store", [30, 40], ["né", "longer"], spk=["bo", "mia"])
    mels = np.zeros((70, 100), "<f2")
    mels[5, 90] = 1
    mels.tofile(store / "mels.f16")
    card = page_of(tmp_path, "show", f"--data={store}", "--noconfig.shuffle").find("article")[0]
    assert card.facts() == {"tok": "<en>né</en> 5 of 8", "lang": "0 (en)", "spk": "0 (bo)"}
    mel, prior = (image.pixels().sum(axis=2)[::-1] for image in card.find("image"))
    assert (mel.shape, np.argwhere(mel > mel.min()).tolist()) == ((100, 40), [[90, 5]])
    assert prior.argmax(axis=0)[[0, 15, 29]].tolist() == [0, 2, 4]
    drawn, padding = (float(card.find(t)[0].attributes["width"]) for t in ("image", "rect"))
    assert padding / drawn == pytest.approx(0.25, abs=0.01)


def test_the_audio_that_plays_is_the_batchs_own(tmp_path):
    gain = "lambda r: {**r, 'waveform': r['waveform'] / 2}"
    config = config_file(tmp_path, "speech_text", f"config.record_transforms = ({gain},)")
    batch = batch_of("speech_text")
    for row, card in enumerate(page_of(tmp_path, "show", config, "--rows=2").find("article")):
        samples, rate = soundfile.read(card.find("audio")[0].file())
        expected = batch["waveform"][row, : batch["waveform_lens"][row]] / 2
        np.testing.assert_allclose(samples, expected, atol=2**-15)
        assert rate == 16_000
        assert card.facts()["text_tokens"].startswith(batch["text"][row])
    assert row == 1


@pytest.mark.parametrize(("audio", "heat_maps"), [("log_mel", 1), ("paths", 0)])
def test_features_and_paths_come_with_their_source_audio(tmp_path, audio, heat_maps):
    flags = ["--config=speech_text", f"--config.audio={audio}", "--config.batch_size_s2t=2"]
    for card in page_of(tmp_path, "show", *flags).find("article"):
        expected = soundfile.read(card.facts()["audio_path"])[0]
        np.testing.assert_allclose(
            soundfile.read(card.find("audio")[0].file())[0], expected, atol=1e-4
        )
        assert len(card.find("image")) == heat_maps


def test_codebooks_of_audio_tokens_are_a_heat_map(tmp_path):
    records = "[{'audio_tokens': np.arange(32).reshape(4, 8), 'text': 'hi'}]"
    lines = [f"config.sources = {{'own': ip.SourceConfig(source={records})}}"]
    config = config_file(tmp_path, "speech_text", *lines, "config.audio = 'tokens'")
    card = page_of(tmp_path, "show", config).find("article")[0]
    assert card.find("image")[0].pixels().shape == (4, 8, 3)


def test_a_codec_page_has_embeddings_and_text(tmp_path):
    (card,) = page_of(tmp_path, "show", "--config=codec", "--rows=1").find("article")
    pipeline = ip.build(config_for(recipe="codec"))
    assert card.find("image")[0].pixels().shape[:2] == pipeline.dataset()[0]["codec_emb"].shape[1:]
    assert card.find(kind="text")[0].text == pipeline.records(0)[0]["text"]


def test_a_robot_page_has_cameras_and_a_line_for_each_action_dimension(tmp_path):
    flags = ["--config=robot", "--config.batch.size=4"]
    batch = batch_of("robot", batch__size=4)
    for row, card in enumerate(page_of(tmp_path, "show", *flags).find("article")):
        cameras = [batch["observation"][name][row] for name in ("image", "wrist_image")]
        np.testing.assert_equal([image.pixels() for image in card.find("img")], cameras)
        assert len(card.find("polyline")) == batch["actions"].shape[2]
        assert f"{(~batch['actions_is_pad'][row]).sum()} of 16 steps" in card.text
        assert card.find(kind="text")[1].text == batch["prompt"][row]


@pytest.mark.parametrize("flag", ["mean=(0.1,0.9,0.5)", "channels_last", "image_dtype=uint8"])
def test_pictures_are_shown_as_they_were_before_normalising(tmp_path, flag):
    flags = ["--config=image_text", "--config.batch.size=4", f"--config.{flag}"]
    batch = batch_of("image_text", batch__size=4, image_dtype="uint8", channels_last=True)
    page = page_of(tmp_path, "show", *flags)
    np.testing.assert_equal([image.pixels() for image in page.find("img")], batch["image"])
    assert [chip.text for chip in page.find(kind="special")] == ["bos", "eos"] * 4


@pytest.mark.parametrize(
    ("remainder", "badge", "valid"), [("fill", "replacement", 8), ("pad", "masked", 5)]
)
def test_a_bad_records_row_is_named_for_what_it_holds(tmp_path, remainder, badge, valid):
    store = write_store(tmp_path / "store", [4] * 6, list("abcdef"))
    mels = np.fromfile(store / "mels.f16", "<f2").reshape(6, -1)
    mels[3] = np.nan
    mels.tofile(store / "mels.f16")
    flags = [f"--data={store}", "--noconfig.shuffle", f"--config.batch.remainder={remainder}"]
    page = page_of(tmp_path, "show", *flags)
    cards = page.find("article")
    for card in cards:
        assert card.facts()["tok"][4] == "abcdef"[int(card.find("b")[0].text[-1])]
    badges = ["".join(own.text for own in card.find(kind="badge")) for card in cards]
    assert badges == ["", "", "", badge, "", "", *["filler" * (remainder == "pad")] * 2]
    assert f"{valid} of 8" in page.find(kind="figures")[0].text
    assert '"u3"' in page.find("table")[1].rows()[1][0]


def test_fields_that_users_add_are_drawn_too(tmp_path):
    added = "'f0': r['mel'][:, 0], 'two': r['mel'][:, :2], 'tag': '<i>', 'odd': {'set': {1}}"
    whole = "'count': 3, 'nan': np.full((8, 4, 4), np.nan), 'none': np.zeros((8, 0, 3))"
    config = config_file(
        tmp_path,
        "speech",
        f"config.record_transforms = (lambda r: {{**r, {added}}},)",
        f"config.batch_transforms = (lambda b: {{**b, {whole}}},)",
        "config.tokenizer = lambda text: [7] * len(text)",
    )
    page = page_of(tmp_path, "show", config, f"--data={write_store(tmp_path / 's', [12, 18])}")
    card = page.find("article")[0]
    assert {"f0", "tag", "odd.set", "none"} <= card.facts().keys()
    assert card.facts()["tok"].startswith("7 7 7")
    assert len(card.find("image")) == 3
    assert ["nan", "float64", "[8, 4, 4]", "", "", "128"] in page.find("table")[0].rows()


def test_a_tokenizer_file_decodes_its_own_ids(tmp_path):
    vocabulary = {"?": 0, "hello": 1}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "?"}
    saved = {"version": "1.0", "model": model, "pre_tokenizer": {"type": "Whitespace"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    store = write_store(tmp_path / "store", [9], ["hello you"])
    flags = [f"--data={store}", f"--config.tokenizer={tmp_path}/tokenizer.json"]
    assert page_of(tmp_path, "show", *flags).find(kind="text")[0].text == "hello ?"


def test_a_page_is_bounded_however_much_is_asked_for(tmp_path):
    noise = "lambda r: {**r, 'noise': np.random.randint(0, 256, (512, 512, 3), np.uint8)}"
    lines = [f"config.record_transforms = ({noise},)", "config.set_batch_size(32)"]
    lines += ["config.max_tokens = 10**6", "config.prior.enabled = False"]
    store = write_store(tmp_path / "store", [2], ["x" * 100_000])
    flags = [config_file(tmp_path, "speech", *lines), f"--data={store}", "--rows=999"]
    page = page_of(tmp_path, "show", *flags)
    assert (tmp_path / "page.html").stat().st_size < 26 << 20
    assert f"The first {len(page.find('article'))} of 32 rows" in page.text
    assert len(page.find(kind="text")[0].text) < 2100


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--step=-1"], "at least 0"),
        ([f"--step={2**63}"], "past the last step"),
        (["--step=1", "--config.num_epochs=1"], "past the last step, which is 0"),
        (["--out={store}/meta.jsonl"], "ends in .html"),
        (["--out={store}/meta.jsonl/page.html"], "Cannot write"),
    ],
)
def test_a_mistake_is_one_line(tmp_path, flags, message):
    store = write_store(tmp_path, [5])
    assert message in error_of("show", f"--data={store}", *(f.format(store=store) for f in flags))
