import concurrent.futures
import io
import random
import subprocess
import sys
import time
import traceback

import pytest

from input_pipeline.errors import DataError, StorageError
from input_pipeline.storage import objects, remote
from input_pipeline.storage.urls import is_remote

MB = 1 << 20
DATA = random.Random(0).randbytes(3 * MB)


@pytest.fixture
def url(server):
    server.files["/a.bin"] = DATA
    return f"{server.url}/a.bin"


def test_only_known_schemes_are_remote():
    assert all(is_remote(f"{s}://a/b") for s in ("s3", "gs", "az", "hf", "http", "https"))
    assert not any(map(is_remote, ["data/s3://a", "/s3", "file:///a", ""]))


@pytest.mark.parametrize("key", ["a/b.bin", "a b/%20#é[*]+?x=1.bin"])
def test_stat_listing_and_read_agree(s3, key):
    url = s3.put(key, b"0123456789")
    entry = remote.stat(url)
    assert (entry.path, entry.size) == (url, 10)
    assert remote.list_folder(s3.url, recursive=True) == [entry]
    assert remote.read(url, version=entry.version) == b"0123456789"


@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_ranges_are_clipped_like_slices(s3, data):
    url = s3.put("a", data)
    for start, stop in [(0, None), (3, None), (2, 5), (4, 4), (8, 99), (10, None), (20, 30)]:
        assert remote.read(url, start, stop) == data[start:stop]


def test_listing_gives_folders_and_hides_their_markers(s3):
    for key in ["d/", "d/sub/", "d/sub/x", "d/b", "d/empty", "d2/y"]:
        s3.put(key, b"" if key.endswith(("/", "empty")) else b"1")

    def names(**options):
        found = remote.list_folder(f"{s3.url}/d/", **options)
        return [(entry.path.removeprefix(s3.url), entry.is_folder) for entry in found]

    assert names() == [("/d/b", False), ("/d/empty", False), ("/d/sub", True)]
    assert names(recursive=True) == [("/d/b", False), ("/d/empty", False), ("/d/sub/x", False)]
    assert remote.list_folder(f"{s3.url}/absent") == []
    assert remote.stat(f"{s3.url}/d2") is None
    assert remote.stat(s3.url) is None


def test_listing_goes_past_1000_keys(s3, tmp_path):
    (tmp_path / "one").write_bytes(b"1")
    urls = [f"{s3.url}/many/{number:04}" for number in range(1005)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda url: remote.upload(tmp_path / "one", url), urls))
    for recursive in (False, True):
        assert [e.path for e in remote.list_folder(f"{s3.url}/many", recursive=recursive)] == urls


def test_upload_in_parts_then_delete(s3, tmp_path):
    (tmp_path / "big").write_bytes(DATA * 3)
    remote.upload(tmp_path / "big", f"{s3.url}/big")
    assert s3.get("big") == DATA * 3
    remote.delete(f"{s3.url}/big")
    remote.delete(f"{s3.url}/big")
    assert remote.stat(f"{s3.url}/big") is None
    with pytest.raises(StorageError, match="big: there is no such object"):
        remote.read(f"{s3.url}/big")


@pytest.mark.parametrize("call", [remote.stat, remote.read, remote.list_folder])
def test_missing_bucket_is_named(s3, call):
    with pytest.raises(StorageError, match=f'there is no bucket "{s3.name}-typo"'):
        call(f"{s3.url}-typo/a")


@pytest.mark.parametrize("start", [0, 5])  # Inside the new object, and past its end.
def test_replaced_object_is_refused(s3, start):
    old = remote.stat(s3.put("a", b"old content"))
    s3.put("a", b"new")
    with pytest.raises(StorageError, match="was replaced"):
        remote.read(old.path, start, 8, version=old.version)


def test_passing_faults_are_retried_and_counted(server, url):
    server.script = [503, 429, lambda request: request.reset()]
    before = remote.requests_made(), remote.bytes_fetched()
    assert remote.read(url, 10, 30) == DATA[10:30]
    assert (remote.requests_made() - before[0], remote.bytes_fetched() - before[1]) == (4, 20)


def test_stalled_server_is_retried(server, url, monkeypatch):
    monkeypatch.setattr(objects, "IDLE_TIMEOUT_S", 1)
    server.script = [lambda request: time.sleep(30)]
    started = time.monotonic()
    assert remote.read(url, 0, 5) == DATA[:5]
    assert time.monotonic() - started < 20


@pytest.mark.parametrize("fault", [500, lambda request: request.serve(cut=10)])
def test_lasting_fault_ends_in_an_error(server, url, fault):
    server.script = [fault] * 4
    with pytest.raises(StorageError, match="still failing after 4 tries"):
        remote.read(url)


def test_download_resumes_for_as_long_as_it_makes_progress(server, url):
    server.files["/a.bin"] = DATA * 4
    server.script = [lambda request: request.serve(cut=2 * MB)] * 5
    pieces = []

    class File(io.RawIOBase):
        def write(self, data):
            pieces.append(bytes(data))

    remote.download(url, File())
    assert b"".join(pieces) == DATA * 4
    assert max(map(len, pieces)) < 3 * MB
    assert all(headers["Range"] for _, _, headers in server.seen[1:])


def test_object_replaced_during_a_download_is_never_mixed(server, url):
    def cut_and_replace(request):
        request.serve(cut=2 * MB)
        server.files["/a.bin"] = DATA[::-1]

    server.script = [cut_and_replace]
    with pytest.raises(StorageError, match="was replaced"):
        remote.download(url, io.BytesIO())


def test_server_without_ranges_or_etags(server, url):
    server.route = lambda request: request.serve(ranges=False, etag=False)
    version = remote.stat(url).version
    assert remote.read(url, 2 * MB, 2 * MB + 9, version=version) == DATA[2 * MB :][:9]
    server.files["/a.bin"] = b"shorter"
    with pytest.raises(StorageError, match="was replaced"):
        remote.read(url, version=version)


def test_signed_url_is_sent_as_given_and_only_by_get(server):
    server.files["/a+b/c"] = b"123"
    assert remote.stat(f"{server.url}/a%2Bb%2Fc?sig=x%2By").size == 3
    assert [seen[:2] for seen in server.seen] == [("GET", "/a%2Bb%2Fc?sig=x%2By")]


@pytest.mark.parametrize("fault", [400, 403, 404, 503, lambda request: request.reset()])
def test_errors_are_one_line_without_secrets(server, url, fault):
    server.script = [fault] * 4
    signed = url.replace("//", "//me:HIDDEN@") + "?sig=HIDDEN"
    with pytest.raises(StorageError, match=r"^http://127.*a\.bin: [^\n]+$") as caught:
        remote.read(signed)
    assert "HIDDEN" not in "".join(traceback.format_exception(caught.value))
    assert len(server.seen) == (1 if fault in (400, 403, 404) else 4)


def test_web_server_cannot_list_or_be_written(url):
    with pytest.raises(remote.CannotListError) as caught:
        remote.list_folder(url)
    assert isinstance(caught.value, DataError)
    with pytest.raises(StorageError, match="cannot be written"):
        remote.delete(url)


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("{}/a/../b", "illegal character sequence"),
        ("s3:///a", "names no bucket"),
        ("http://[/a", "not a valid URL"),
        ("data/a", "not an s3://"),
    ],
)
def test_malformed_url_is_refused(s3, url, problem):
    with pytest.raises(StorageError, match=problem):
        remote.read(url.format(s3.url))


def test_obstore_loads_late_and_a_forked_child_fails_instead_of_hanging(url):
    script = """if True:
        import os, signal, sys
        from input_pipeline.storage import remote
        assert "obstore" not in sys.modules
        remote.stat(sys.argv[1])
        if os.fork() == 0:
            signal.alarm(10)
            remote.stat(sys.argv[1])
        os.wait()
    """
    done = subprocess.run([sys.executable, "-c", script, url], capture_output=True, text=True)
    assert 'Start workers with the "spawn" method' in done.stderr
