"""Pictures from the web: a million in tars, and lists of links. Every server is on loopback."""

import gzip
import io
import json
import subprocess
import sys
import tarfile
import threading
import time

import numpy as np
import pytest
from PIL import Image

import input_pipeline as ip
from tests.commands import MAIN
from tests.recipes.pictures import RAW, captions, encode, grey, in_order
from tests.storage.conftest import server  # noqa: F401
from tests.stores import config_for

TARS, PER_TAR = 200, 5000


def numbered(*numbers):
    """Returns a picture whose first pixels are these greys. In BMP they stay plain bytes."""
    pixels = np.zeros((4, 4, 3), np.uint8)
    pixels[0, : len(numbers)] = np.array(numbers)[:, None]
    return encode(Image.fromarray(pixels), "BMP")


@pytest.fixture
def crawl(server):  # noqa: F811
    """Serves tars that are made on request. Each picture shows the numbers of its tar and row."""
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for row in range(PER_TAR):
            member, data = tarfile.TarInfo(f"{row}.bmp"), numbered(255, *divmod(row, 100))
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    template = file.getvalue()

    class Tars(dict):
        def get(self, path):
            if not path.endswith(".tar"):
                return super().get(path)
            return template.replace(b"\xff" * 3, bytes([int(path[1:-4])] * 3))

    names = [f"{number:05}.tar" for number in range(TARS)]
    info = {"splits": {"train": {"filenames": names, "shard_lengths": [PER_TAR] * TARS}}}
    server.files = Tars({"/_info.json": json.dumps(info).encode()})
    server.route = lambda request: request.serve(etag=False) or True
    return server


def streamed(crawl, cache):
    return ip.build(config_for(crawl.url, recipe="image_text", cache__dir=str(cache), **RAW))


def ids_in(batch):
    return [f"{t:05}.tar:{100 * a + b}" for t, a, b in batch["image"][:, 0, :3, 0].tolist()]


def tars_asked_for(crawl):
    return len({path for _, path, _ in crawl.seen if path.endswith(".tar")})


def test_a_million_pictures_start_after_a_few_tars(crawl, tmp_path):
    pipeline = streamed(crawl, tmp_path)
    with pipeline.to_numpy() as batches:
        assert ids_in(next(batches)) == [record["id"] for record in pipeline.records(0)]
    assert 8 <= tars_asked_for(crawl) <= 24
    assert pipeline.steps_per_epoch == -(-TARS * PER_TAR // 256)


def test_a_run_killed_mid_epoch_resumes_on_the_same_batches(crawl, tmp_path):
    flags = [f"--config.{name}={value}" for name, value in RAW.items()]
    flags += ["--config=image_text", f"--data=s0={crawl.url}", f"--config.cache.dir={tmp_path}"]
    flags += [f"--checkpoint_dir={tmp_path}", "--steps=0", "--start_step=1900"]
    saved = tmp_path / "state.json"
    with subprocess.Popen([sys.executable, MAIN, *flags], stdout=subprocess.DEVNULL) as run:
        try:
            while not (saved.exists() and json.loads(saved.read_text())["step"] > 1901):
                assert run.poll() is None
                time.sleep(0.02)
        finally:
            run.kill()
    state, unbroken = json.loads(saved.read_text()), streamed(crawl, tmp_path / "another")
    with streamed(crawl, tmp_path).to_numpy() as batches:
        batches.set_state(state)
        for step in (state["step"], state["step"] + 1):
            assert ids_in(next(batches)) == [record["id"] for record in unbroken.records(step)]
    assert tars_asked_for(crawl) <= 32  # Of the hundred that the steps before had read.


def links(folder, urls, **settings):
    """Returns a config over a list as opendiffusionai/cc12m-4mp-realistic has it."""
    rows = [
        {"url": url, "caption_llava": "long", "caption_llava_short": str(i)}
        for i, url in enumerate(urls)
    ]
    (folder / "4mp.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    settings = {"sources__s0__links__allow_private": True, **RAW, **settings}
    return in_order(folder / "4mp.jsonl.gz", cache__dir=str(folder / "cache"), **settings)


def published(server, count):  # noqa: F811
    server.files |= {f"/{i}.jpg": grey(i) for i in range(count)}
    return [f"{server.url}/{i}.jpg" for i in range(count)]


def run(config):
    with ip.build(config).to_numpy() as batches:
        return list(batches), batches.stats()


def test_links_are_fetched_once_and_a_few_at_a_time(server, tmp_path):  # noqa: F811
    room, together, excess = threading.Semaphore(6 + 1), threading.Barrier(4), []

    def route(request):
        if not room.acquire(blocking=False):
            excess.append(request.path)
        if int(request.path[1:-4]) < 4:
            together.wait(30)  # One loader thread alone would never get past this.
        time.sleep(0.02)
        room.release()

    server.route = route
    urls = published(server, 48)
    config = links(tmp_path, urls, num_epochs=2, loader__download_threads=6, loader__threads=1)
    batches, stats = run(config)
    for batch, start in zip(batches, [*range(0, 48, 4)] * 2, strict=True):
        assert captions(batch) == [str(i) for i in range(start, start + 4)]
        assert batch["image"][:, 0, 0, 0].tolist() == list(range(start, start + 4))
    np.testing.assert_equal(run(config)[0], batches)
    assert (len(server.seen), excess, stats["bad_records"]) == (48, [], 0)


def test_dead_links_are_replaced_and_tried_once_a_run(server, tmp_path, caplog):  # noqa: F811
    (tmp_path / "secret.png").write_bytes(grey(200))
    server.files |= {"/large": bytes(3000), "/page": b"<html>parked</html>", "/empty": b""}
    released = threading.Event()
    server.route = lambda request: (
        request.reply(503)
        if request.path == "/busy"
        else request.path == "/slow" and released.wait(30)
    )
    causes = {
        f"{server.url}/gone?token=hush": "HTTP 404",
        f"{server.url}/busy": "HTTP 503",
        f"{server.url}/slow": "took over 3 s",
        f"{server.url}/large": "larger than 2,048 bytes",
        f"{server.url}/page": "is not an image",
        f"{server.url}/empty": "was empty",
        f"file://{tmp_path}/secret.png": "not an http or https URL",
        f"{tmp_path}/secret.png": "not an http or https URL",
    }
    limits = {"sources__s0__links__timeout": 3, "sources__s0__links__max_bytes": "2kb"}
    config = links(tmp_path, [*published(server, 24), *causes], size=8, num_epochs=2, **limits)
    batches, stats = run(config)
    released.set()
    assert (len(batches), stats["bad_records"]) == (8, 8)
    for batch in batches:
        assert batch["valid"].all()
        assert captions(batch) == [str(level) for level in batch["image"][:, 0, 0, 0]]
    for url, cause in causes.items():
        shown = url.partition("?")[0]
        (message,) = [message for message in caplog.messages if f"({shown})" in message]
        assert cause in message.rpartition("): ")[2]
    assert "hush" not in caplog.text
    assert len(server.seen) == 24 + 6

    server.files["/gone"] = grey(24)
    assert captions(run(config)[0][3])[0] == "24"


def test_private_addresses_are_refused_unless_allowed(server, tmp_path):  # noqa: F811
    config = links(tmp_path, published(server, 4))
    run(config)  # What this leaves in the cache must not let them through either.
    connections = server.connections
    config.sources["s0"].links = ip.SourceConfig().links
    with pytest.raises(ip.DataError, match=r"private.*links\.allow_private"):
        run(config)
    assert server.connections == connections == 4


def test_a_list_larger_than_the_cache_stays_within_it(server, tmp_path):  # noqa: F811
    urls, limit = published(server, 64), 8 * len(grey(1))
    batches, stats = run(links(tmp_path, urls, cache__limit=limit))
    assert [text for batch in batches for text in captions(batch)] == [str(i) for i in range(64)]
    kept = sum(path.stat().st_size for path in tmp_path.rglob("entries/*/*"))
    assert 0 < kept <= limit
    assert stats["bad_records"] == 0
