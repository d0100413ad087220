import hashlib
import io
import json
import re
import tarfile
import urllib.parse

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import input_pipeline as ip
from tests.sources import tables
from tests.sources.tables import web  # noqa: F401

ROOT = "hf://datasets/lab/set"


def parquet(numbers):
    rows = [
        {
            "image": {"bytes": tables.png(n), "path": None},
            "audio": {"bytes": tables.flac(n), "path": None},
            "emb": tables.embedding(n).tolist(),
            "text": tables.caption(n),
        }
        for n in numbers
    ]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def tar(numbers):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for n in numbers:
            for extension, data in [("png", tables.png(n)), ("txt", tables.caption(n).encode())]:
                member = tarfile.TarInfo(f"{n}.{extension}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def json_lines(numbers):
    rows = [{"file_name": f"{n}.png", "caption": tables.caption(n)} for n in numbers]
    return "\n".join(map(json.dumps, rows)).encode()


def route(request):
    """The hub's tree and resolve routes, over the server's own files."""
    path, _, query = request.path.partition("?")
    found = re.search(r"/lab/set/(tree|resolve)/[^/]+/?(.*)", path)
    kind, name, files = found[1], urllib.parse.unquote(found[2]), request.server.files
    if kind == "resolve" and f"/{name}" in files:
        oid = hashlib.md5(data := files[f"/{name}"]).hexdigest()
        if request.command == "HEAD":
            return request.reply(200, data, {"X-Repo-Commit": "c0ffee", "ETag": f'"{oid}"'})
        request.path = f"/{found[2]}"
        return False
    items, prefix = {}, f"/{name}/" if name else "/"
    for own, data in files.items() if kind == "tree" else ():
        first, more, _ = own.removeprefix(prefix).partition("/")
        if own.startswith(prefix) and more and query != "recursive=true":
            items[first] = {"type": "directory", "path": (prefix + first)[1:]}
        elif own.startswith(prefix):
            oid = hashlib.md5(data).hexdigest()
            items[own] = {"type": "file", "path": own[1:], "size": len(data), "oid": oid}
    if not items:
        return request.reply(404, headers={"X-Error-Code": "EntryNotFound"})
    return request.reply(200, json.dumps(list(items.values())).encode())


@pytest.fixture(params=["hub", "clone"])
def publish(request, web, monkeypatch, tmp_path):  # noqa: F811
    """Makes a repository of some files and a card's YAML, and returns its path."""
    monkeypatch.setenv("HF_ENDPOINT", web.url)
    web.route = route

    def publish(files, card="license: mit"):
        files = {"README.md": f"---\n{card.strip()}\n---\n# A set\n".encode(), **files}
        web.files = {f"/{name}": data for name, data in files.items()}
        for name, data in files.items():
            (path := tmp_path / "se[t]" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        return ROOT if request.param == "hub" else tmp_path / "se[t]"

    return publish


CARD = """
configs:
- config_name: clean
  default: true
  data_files:
  - split: train.100
    path: clean/a/*
  - split: train.360
    path: [clean/b/0.parquet, "clean/b/1*"]
  - split: other
    path: "**/held-out.parquet"
- config_name: no
  data_files: clean/a/*.parquet
- config_name: 2020
  data_dir: year
"""


@pytest.fixture
def subsets(publish):
    parts = {"clean/a/0": [0, 1], "clean/b/0": [2], "clean/b/1": [3], "clean/held-out": [4]}
    parts |= {"year/train-0": [5], "year/test-0": [6]}
    files = {f"{name}.parquet": parquet(numbers) for name, numbers in parts.items()}
    return publish({**files, "clean/a/notes.txt": b"Not data."}, CARD)


@pytest.mark.parametrize("recipe", tables.CHECKS)
def test_every_recipe_reads_the_default_subset(subsets, recipe):
    tables.check(recipe, subsets, range(4))


def test_subsets_and_splits_of_the_card(subsets):
    tables.check_in_grain(subsets, range(4))
    assert tables.numbers_in(subsets, "train.360+other") == [2, 3, 4]
    assert tables.numbers_in(subsets, subset="no") == [0, 1]
    assert tables.numbers_in(subsets, "test", subset="2020") == [6]
    with pytest.raises(ip.ConfigError, match=r'no subset "dirty".* one of: clean, no, 2020'):
        tables.numbers_in(subsets, subset="dirty")
    with pytest.raises(ip.DataError, match=r"one of: other, train\.100, train\.360"):
        ip.build(tables.config_of("image_text", subsets, split="test"))


@pytest.mark.parametrize(
    ("train", "held_out", "split", "subset"),
    [
        ("data/train-00000-of-00001-a1b2.parquet", "data/hard-00000-of-00001.parquet", "hard", ""),
        ("default/partial-train/0000.parquet", "default/other/0000.parquet", "other", ""),
        ("en/train.parquet", "en/valid.parquet", "validation", "en"),
        ("cc-train-0000.tar", "cc-test-0000.tar", "test", ""),
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl", "test", ""),
        ("train.jsonl", "test.jsonl", "test", ""),
    ],
)
def test_file_names_give_the_splits(publish, train, held_out, split, subset):
    write = {"parquet": parquet, "tar": tar, "jsonl": json_lines}[train.rpartition(".")[2]]
    pictures = {f"{train[: train.rfind('/') + 1]}{n}.png": tables.png(n) for n in range(3)}
    path = publish({train: write([0, 1]), held_out: write([2]), **pictures})
    tables.check("image_text", path, [0, 1], subset=subset)
    assert tables.numbers_in(path, split, subset=subset) == [2]
    with pytest.raises(ip.ConfigError, match='no subset "typo"'):
        tables.numbers_in(path, subset="typo")


def test_lists_that_a_card_names(publish):
    card = "configs:\n- config_name: all\n  data_files: ['*.jsonl', more.csv]"
    table = b'file_name,caption\r\n2.png,"""caf\xc3\xa9 2"\r\n'
    files = {"a.jsonl": json_lines([0]), "b.jsonl": json_lines([1]), "more.csv": table}
    path = publish({**files, **{f"{n}.png": tables.png(n) for n in range(3)}}, card)
    tables.check("image_text", path, range(3))


def test_only_the_tars_in_use_are_downloaded(publish, web):  # noqa: F811
    files = {f"cc-train-{n:04}.tar": tar([n]) for n in range(20)}
    info = {"splits": {"train": {"filenames": list(files), "shard_lengths": [1] * 20}}}
    card = "configs:\n- config_name: default\n  data_files: '*.tar'"
    path = publish({**files, "_info.json": json.dumps(info).encode()}, card)
    assert ip.sources.read_images(path)[13]["text"] == tables.caption(13)
    asked = {path.rpartition("/")[2] for _, path, _ in web.seen if path.endswith(".tar")}
    assert asked == ({"cc-train-0000.tar", "cc-train-0013.tar"} if path == ROOT else set())


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ("- config_name: a\n- config_name: b", "has several subsets"),
        ("- data_files: ../*.parquet", "is refused"),
        ("- data_dir: /etc", "is refused"),
        ("- data_files: gone/*", r"no file is named gone/\*"),
        ("- data_files: [{split: train}]", "must give each split a name and a path"),
        ("- data_files: [", r"README\.md: .*Mend its configs"),
        ("- data_files: '*.py'", "refs/convert/parquet"),
    ],
)
def test_a_card_that_cannot_be_followed_is_explained(publish, configs, message):
    path = publish(
        {"a.parquet": parquet([0]), "set.py": b"raise SystemExit"}, f"configs:\n{configs}"
    )
    with pytest.raises((ip.ConfigError, ip.DataError), match=message):
        ip.sources.read_images(path)
