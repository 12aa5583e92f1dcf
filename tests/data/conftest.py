import pytest


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def prepared(cli):
    """Prepare `photos` as `data`, and give what the command printed."""

    def run(*flags):
        code, out, err = cli("prepare", "photos", "data", "--overwrite", *flags)
        assert code == 0, err
        return out

    return run


@pytest.fixture
def refused(cli, tmp_path):
    """The same where it must stop. Gives the message."""

    def run(*flags):
        code, _, err = cli("prepare", "photos", "refused", *flags)
        assert (code, (tmp_path / "refused").exists()) == (1, False)
        return err

    return run
