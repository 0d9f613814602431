import os
import tempfile

import pytest

# Set before `datasets` is imported: tests neither read nor fill the user's cache of prepared data.
_cache = tempfile.TemporaryDirectory(prefix="finetune-tests-")
os.environ["HF_DATASETS_CACHE"] = _cache.name


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
