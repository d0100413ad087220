import json

import pytest

import input_pipeline as ip
from tests.storage.conftest import server  # noqa: F401
from tests.stores import config_for, write_store


@pytest.fixture
def store(tmp_path):
    return write_store(tmp_path / "a", [4, 4], ["a", ""], spk=["mia", "bo"], lang=["hi", "en"])


def build(*stores, **ids):
    settings = {f"ids__{name}": value for name, value in ids.items()}
    return ip.build(config_for(*stores, shuffle=False, batch__row_multiple=2, **settings))


def test_supplied_tables_decide_every_id(store):
    tokens = {"pad": 9, "byte_offset": 10, "<en>": 1, "</en>": 2, "<hi>": 3, "</hi>": 4}
    pipeline = build(
        store, speakers={"bo": 7, "mia": 3}, languages={"hi": 0, "en": 5}, tokens=tokens
    )
    batch = pipeline.dataset()[0]
    assert batch["spk"].tolist() == [3, 7]
    assert batch["lang"].tolist() == [[0, 0, 0], [5, 5, 0]]
    assert batch["tok"].tolist() == [[3, 107, 4], [1, 2, 9]]
    assert pipeline.info["vocab_size"] == 266


@pytest.mark.parametrize(
    "content", [{"mia": 0, "bo": 1}, ["mia", "bo"], {"speakers": {"mia": 0, "bo": 1}}], ids=str
)
def test_a_table_may_be_a_json_file(store, tmp_path, content):
    (tmp_path / "table.json").write_text(json.dumps(content), "utf-8-sig")
    assert build(store, speakers=tmp_path / "table.json").info["speakers"] == {"mia": 0, "bo": 1}


def test_a_saved_table_only_grows_at_its_end(store, tmp_path):
    file, more = tmp_path / "ids.json", write_store(tmp_path / "b", [4], spk=["al"], lang=["de"])
    before, after = build(store, file=file).info, build(more, file=file).info
    assert after["speakers"] == {"bo": 0, "mia": 1, "al": 2}
    assert after["languages"] == {"en": 0, "hi": 1, "de": 2}
    assert after["tokens"] == before["tokens"] | {"<de>": 261, "</de>": 262}
    assert build(store, more, file=file).info == after


def test_a_table_that_contradicts_the_saved_one_is_refused_and_changes_nothing(store, tmp_path):
    file = tmp_path / "ids.json"
    build(store, file=file)
    saved = file.read_bytes()
    with pytest.raises(ip.ConfigError, match='does not give "bo" the id 0'):
        build(store, file=file, speakers={"mia": 0, "bo": 1})
    assert file.read_bytes() == saved


def test_another_file_is_never_taken_for_the_saved_tables(store, tmp_path):
    file = tmp_path / "notes.json"
    file.write_text('{"bo": 0}')
    with pytest.raises(ip.ConfigError, match="is no ids file of version 1"):
        build(store, file=file)
    assert file.read_text() == '{"bo": 0}'


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ({"speakers": {"mia": 0}}, 'record "u1" has spk "bo", which is not in config.ids.speakers'),
        ({"languages": {"en": 0}}, 'record "u0" has lang "hi"'),
        ({"speakers": {"mia": -1, "bo": 0}}, "gives 'mia' the id -1"),
        ({"languages": {"en": 0, "hi": 2**30}}, "gives 'hi' the id"),
        ({"tokens": {"<en>": 300, "</en>": 301}}, "no id for </hi>"),
        ({"tokens": {"bos": 300}}, 'has "bos"'),
        ({"tokens": {"pad": 257}}, "the id 257 of <en> is taken"),
    ],
    ids=str,
)
def test_a_table_that_cannot_serve_is_named(store, ids, message):
    with pytest.raises(ip.ConfigError, match=message):
        build(store, **ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "is empty"),
        ("3", "must map names to ids"),
        ('{"mia": true, "bo": 0}', "gives 'mia' the id True"),
        ('["mia", "bo", "mia"]', "lists 'mia' twice"),
        ('{"mia": 0,\n"bo": ', ":2: not valid JSON"),
    ],
)
def test_a_faulty_table_file_is_named(store, tmp_path, text, message):
    (tmp_path / "table.json").write_text(text)
    with pytest.raises((ip.ConfigError, ip.DataError), match=f"table.json.*{message}"):
        build(store, speakers=tmp_path / "table.json")


def test_a_span_in_a_language_that_a_supplied_table_lacks_is_named(tmp_path):
    store = write_store(tmp_path, [4], ["<hi>a</hi>"])
    with pytest.raises(ip.ConfigError, match="has <hi> spans"):
        ip.build(config_for(store, code_switching=True, ids__languages={"en": 0}))


def test_a_remote_file_is_read_but_cannot_grow(store, tmp_path, server, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ip.ConfigError, match="only a local file can be written"):
        build(store, file=f"{server.url}/ids.json")
    saved = build(store, file="ids.json").info
    server.files["/ids.json"] = (tmp_path / "ids.json").read_bytes()
    assert build(store, file=f"{server.url}/ids.json").info == saved
