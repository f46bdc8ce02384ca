"""A real S3 server on loopback. Tests ask for the fixture `s3`."""

import logging
import os
import uuid
from typing import Any, NamedTuple

import pytest

_KEY, _SECRET = "test-key", "test-secret-3f9a"


class Bucket(NamedTuple):
    """`url` is `s3://NAME`, and `client` is boto3's, for setting up and checking without the product."""

    name: str
    url: str
    storage_options: dict[str, Any]
    client: Any

    def put(self, key, content):
        self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]


@pytest.fixture(scope="session")
def s3_endpoint():
    """The server's URL. While it runs, boto sees dummy credentials only, and never asks for instance metadata."""
    from moto.server import ThreadedMotoServer

    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
            patch.setenv(name, os.devnull)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", _KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", _SECRET)
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", endpoint)
        yield endpoint
        server.stop()


@pytest.fixture
def s3(s3_endpoint):
    """A new, empty bucket on the session's server."""
    import boto3

    name = f"test-{uuid.uuid4().hex[:12]}"
    client = boto3.client("s3", endpoint_url=s3_endpoint)
    client.create_bucket(Bucket=name)
    return Bucket(name, f"s3://{name}", {"key": _KEY, "secret": _SECRET, "endpoint_url": s3_endpoint}, client)
