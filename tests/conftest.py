import gc
import os
import socket
import sys
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["WANDB_MODE"] = "offline"
os.environ["OMP_NUM_THREADS"] = "1"  # on tiny tensors, and beside other tests, more threads only spin
# No test may reach a real object store, a metadata service, or the credentials of whoever runs it.
_no_store = socket.socket()  # bound and never listening, so that every connection is refused
_no_store.bind(("127.0.0.1", 0))
for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_", "GOOGLE_"))]:
    del os.environ[name]
os.environ |= {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_no_store.getsockname()[1]}",
    "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{_no_store.getsockname()[1]}",
    "FSSPEC_GS_TOKEN": "anon",
    "FSSPEC_GCS_TOKEN": "anon",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
# DeepSpeed looks for ninja on PATH, also when pytest runs from a virtual environment that is not active.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_token_cache(tmp_path_factory):
    os.environ["EASY_CONTEXT_CACHE"] = str(tmp_path_factory.mktemp("token-cache"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk all that the libraries have imported


def pytest_runtest_setup(item):
    if "peft" in sys.modules:  # it would import bitsandbytes in the way that asks the hub for a kernel
        from easy_context.weights.nf4 import bitsandbytes

        bitsandbytes()
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A tiny Llama's folder, without a tokenizer. Do not change it."""
    from tests.tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Tokenized documents of ragged lengths. Do not change the file."""
    from tests.tiny import make_data

    return make_data(tmp_path_factory.mktemp("data") / "documents.jsonl")


@pytest.fixture
def s3():
    """A new bucket on a local S3 server."""
    from tests.s3_server import shared_server

    return shared_server().new_bucket()
