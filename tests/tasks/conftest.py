import pytest


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch, few_patches):
    monkeypatch.chdir(tmp_path)
