import json
import sys
import uuid

import pytest

from input_pipeline.errors import StorageError
from input_pipeline.storage import remote


@pytest.fixture
def bucket(server, monkeypatch):
    """The name of a bucket on `server` that holds the object "a"."""
    name = f"b{uuid.uuid4().hex}"
    server.files[f"/{name}/a"] = b"data"
    monkeypatch.setenv("S3_ENDPOINT_URL", server.url)
    return name


@pytest.fixture
def no_boto3(monkeypatch):
    monkeypatch.setitem(sys.modules, "boto3", None)


def signature(server):
    return server.seen[-1][2].get("Authorization", "")


def deny_strangers(request):
    return "Authorization" not in request.headers and request.reply(403)


@pytest.mark.usefixtures("no_boto3")
def test_profile_gives_keys_region_and_endpoint(server, bucket, monkeypatch, tmp_path):
    (tmp_path / "aws-config").write_text(
        f"[profile lab]\nregion = eu-west-3\nendpoint_url = {server.url}\n"
    )
    (tmp_path / "aws-credentials").write_text(
        "[default]\naws_access_key_id = OTHER\naws_secret_access_key = x\n"
        "[lab]\naws_access_key_id = LAB\naws_secret_access_key = 5%\naws_session_token = T\n"
    )
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.delenv("S3_ENDPOINT_URL")
    assert remote.read(f"s3://{bucket}/a") == b"data"
    assert "Credential=LAB/" in signature(server)
    assert "/eu-west-3/" in signature(server)
    assert server.seen[-1][2]["x-amz-security-token"] == "T"


def test_profile_that_runs_a_program_goes_through_boto3(server, bucket, monkeypatch, tmp_path):
    keys = {"Version": 1, "AccessKeyId": "PROGRAM", "SecretAccessKey": "x"}
    (tmp_path / "keys").write_text(json.dumps(keys))
    (tmp_path / "aws-config").write_text(f"[default]\ncredential_process = cat {tmp_path}/keys\n")
    with monkeypatch.context() as without:
        without.setitem(sys.modules, "boto3", None)
        with pytest.raises(StorageError, match="pip install boto3"):
            remote.read(f"s3://{bucket}/a")
    remote.read(f"s3://{bucket}/a")
    assert "Credential=PROGRAM/" in signature(server)


def test_unknown_profile_is_named(bucket, monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "typo")
    with pytest.raises(StorageError, match='AWS_PROFILE names "typo"'):
        remote.stat(f"s3://{bucket}/a")


def test_without_credentials_public_data_reads_and_private_data_says_why(server, bucket):
    assert remote.read(f"s3://{bucket}/a") == b"data"
    server.route = deny_strangers
    with pytest.raises(StorageError, match=r"access denied .* No AWS credentials were found"):
        remote.read(f"s3://{bucket}/a")
    assert len(server.seen) == 2


def test_denied_key_is_not_retried(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    server.route = lambda request: request.reply(403, b"<Code>InvalidAccessKeyId</Code>")
    with pytest.raises(StorageError, match=r"InvalidAccessKeyId.*AWS_ACCESS_KEY_ID"):
        remote.list_folder(f"s3://{bucket}")
    assert len(server.seen) == 1


def test_signing_can_be_turned_off(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "true")
    remote.read(f"s3://{bucket}/a")
    assert signature(server) == ""


def test_bucket_in_another_region_is_found_once(server, bucket, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "KEY")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "x")
    server.route = lambda request: (
        "/ap-south-1/" not in signature(server)
        and request.reply(301, headers={"x-amz-bucket-region": "ap-south-1"})
    )
    assert remote.read(f"s3://{bucket}/a") == remote.read(f"s3://{bucket}/a") == b"data"
    assert len(server.seen) == 4


@pytest.mark.usefixtures("no_boto3")
@pytest.mark.parametrize("has_role", [True, False])
def test_machine_role_is_tried_only_after_a_denial(server, bucket, monkeypatch, has_role):
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
    monkeypatch.delenv("AWS_EC2_METADATA_DISABLED")
    remote.read(f"s3://{bucket}/a")
    assert len(server.seen) == 1
    server.route = lambda request: bucket in request.path and deny_strangers(request)
    if not has_role:
        with pytest.raises(StorageError, match=r"403\). No AWS credentials were found"):
            remote.read(f"s3://{bucket}/a")
        return
    role = {"AccessKeyId": "ROLE", "SecretAccessKey": "x", "Token": "T"}
    server.files["/latest/api/token"] = b"token"
    server.files["/latest/meta-data/iam/security-credentials/"] = b"name"
    server.files["/latest/meta-data/iam/security-credentials/name"] = json.dumps(
        role | {"Expiration": "2999-01-01T00:00:00Z"}
    ).encode()
    assert remote.read(f"s3://{bucket}/a") == b"data"
    assert "Credential=ROLE/" in signature(server)


def test_public_google_bucket(server, bucket, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    assert remote.read(f"gs://{bucket}/a", 1, 3) == b"at"
    server.route = deny_strangers
    with pytest.raises(StorageError, match="gcloud auth application-default login"):
        remote.read(f"gs://{bucket}/a")


def test_azure_connection_string(server, bucket, monkeypatch):
    with pytest.raises(StorageError, match="AZURE_STORAGE_ACCOUNT_NAME"):
        remote.read(f"az://{bucket}/a")
    connection = f"AccountName=lab;AccountKey=a2V5cw==;BlobEndpoint={server.url}"
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", connection)
    assert remote.read(f"az://{bucket}/a") == b"data"
    assert signature(server).startswith("SharedKey lab:")
