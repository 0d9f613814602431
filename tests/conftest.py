import gc
import os
import tempfile

import pytest

# Set before `datasets` is imported: tests neither read nor fill the user's cache of prepared data.
_cache = tempfile.TemporaryDirectory(prefix="finetune-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache.name
# Tiny models gain nothing from threads, and lose much on a busy machine.
os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_finish():
    gc.freeze()  # each run of the Trainer collects garbage, and would walk all that the libraries hold


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
