import os
from importlib import import_module
from importlib.util import find_spec

import pytest

from tests.compat.libraries import shims_on
from tests.fairseq.toy import Toy


@pytest.fixture(scope="package")
def fairseq():
    """The real fairseq, with the fixes on. Importing it while collecting would load fairscale."""
    if find_spec("fairseq") is None:
        pytest.skip("needs fairseq")
    with shims_on(), pytest.MonkeyPatch.context() as patch:
        fairseq = import_module("fairseq")
        patch.setattr("pipe_adapter.fairseq.halves._LEAST_ROWS", 1)  # Split even the toy's steps.
        yield fairseq


@pytest.fixture(scope="package")
def toy(fairseq, tmp_path_factory):
    return Toy(tmp_path_factory.mktemp("fairseq"))


@pytest.fixture(autouse=True)
def _gpus_are_cpus(_seed_and_real_devices):
    os.environ["PIPE_ADAPTER_CPU"] = "1"
    yield
    os.environ.pop("PIPE_ADAPTER_CPU", None)
