"""Whatever stops a command, the earlier result stays whole, and the next run leaves no scratch."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
from support import contents, fit_run, photos, save_run, small

from timm_rope_vit.system.staging import recover, staged

resource = pytest.importorskip("resource")

COMMANDS = {
    "prepare": ["prepare", "photos", "results/data"],
    "export": ["export", "run.pth.tar", "results/model"],
    "convert": ["convert", "model", "results/model"],
    "sweep": ["sweep", "model", "--data", "photos", "--sizes", 16, "--out", "results"],
    "embed": ["embed", "model", "photos", "--out", "results/vectors.npz"],
    "embed --dense": ["embed", "model", "photos", "--dense", "--picture", "--out", "results/maps.npz"],
    "attention": ["attention", "model", "photos/bars/0.jpg", "--out", "results/map.png"],
}


@pytest.fixture
def workplace(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    fit_run(tmp_path / "run.pth.tar", photos(tmp_path / "photos", "rotated"), metric=None)
    assert cli("export", "run.pth.tar", "model")[0] == 0
    return tmp_path


@pytest.mark.parametrize("command", COMMANDS)
def test_a_full_disk_is_one_line_and_keeps_the_earlier_result(workplace, cli, capsys, command):
    assert cli(*COMMANDS[command])[0] == 0
    before = contents(workplace / "results")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))  # Python turns the signal into an OSError
    try:
        code, _, err = cli(*COMMANDS[command], "--overwrite")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (code, len(err.splitlines())) == (1, 1), err
    after = contents(workplace / "results")
    after.pop("sweep.unfinished.csv", None)
    assert after == before


def states_of_a_write(folder, monkeypatch, write):
    """Copies of `folder` as a kill would leave it, before each rename or removal that `write` makes."""
    copies = (folder.with_name(f"killed {count}") for count in itertools.count())
    states = []

    def copying_first(operation):
        def run(*arguments, **options):
            states.append(shutil.copytree(folder, next(copies)))
            return operation(*arguments, **options)

        return run

    with monkeypatch.context() as patch:
        for owner, name in ((Path, "rename"), (os, "unlink"), (os, "rmdir")):
            patch.setattr(owner, name, copying_first(getattr(owner, name)))
        write()
    return states


@pytest.mark.parametrize("files", [["model/a", "model/b"], ["a", "b", "c"]], ids=["folder", "files"])
def test_a_kill_at_any_step_is_recovered_to_one_whole_result(tmp_path, monkeypatch, files):
    targets = [tmp_path / "out" / name for name in dict.fromkeys(file.split("/")[0] for file in files)]

    def write(text):
        with staged(*targets) as draft:
            for file in files:
                (draft.parent / file).parent.mkdir(exist_ok=True)
                (draft.parent / file).write_bytes(text)

    write(b"old")
    outcomes = []
    for state in states_of_a_write(tmp_path / "out", monkeypatch, lambda: write(b"new")):
        recover(state / targets[0].name)
        assert sorted(path.name for path in state.iterdir()) == [target.name for target in targets]
        assert sorted(contents(state)) == files
        (outcome,) = set(contents(state).values())
        outcomes.append(outcome)
    renames = 2 * len(targets)
    assert outcomes == [b"old"] * renames + [b"new"] * (len(outcomes) - renames)


def test_a_first_write_that_is_killed_leaves_all_of_its_files_or_none(tmp_path, monkeypatch):
    def write():
        with staged(tmp_path / "out/a", tmp_path / "out/b") as draft:
            draft.touch()
            draft.with_name("b").touch()

    outcomes = set()
    for state in states_of_a_write(tmp_path / "out", monkeypatch, write):
        recover(state / "a")
        outcomes.add("".join(sorted(contents(state))))
    assert outcomes == {"", "ab"}


@pytest.mark.parametrize("command", ["predict", "export"])
def test_the_next_command_brings_back_a_model_that_a_kill_hid(workplace, cli, monkeypatch, command):
    cli(*COMMANDS["export"])
    before = contents(workplace / "results")
    states = states_of_a_write(workplace / "results", monkeypatch, lambda: cli(*COMMANDS["convert"], "--overwrite"))
    (hidden,) = (state for state in states if not (state / "model").exists())
    if command == "predict":
        assert cli("predict", hidden / "model", "photos/bars/0.jpg")[0] == 0
    else:
        assert "already holds a model" in cli("export", "run.pth.tar", hidden / "model")[2]
    assert contents(hidden) == before


@pytest.mark.parametrize(
    "command", ["convert model model", "distil local-dir:model photos model", "export on.pth.tar model"]
)
def test_no_command_replaces_the_model_that_it_reads(workplace, cli, command):
    save_run(workplace / "on.pth.tar", small("vit_rope_mixed_tiny"), "local-dir:model", "photos")
    before = contents(workplace)
    code, _, err = cli(*command.split(), "--overwrite")
    assert (code, "is an input" in err, contents(workplace)) == (1, True, before)


def test_a_second_writer_is_refused_and_disturbs_nothing(tmp_path):
    with staged(tmp_path / "file") as draft:
        draft.write_text("first")
        recover(tmp_path / "file")
        with pytest.raises(OSError, match="Another process"), staged(tmp_path / "file"):
            pass
    assert contents(tmp_path) == {"file": b"first"}


def test_a_file_never_replaces_a_folder(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes").write_text("kept")
    with pytest.raises(FileExistsError), staged(tmp_path / "mine") as draft:
        draft.write_text("new")
    assert contents(tmp_path) == {"mine/notes": b"kept"}


@pytest.mark.parametrize(
    ("command", "changed"),
    [
        ("prepare", "data/classes.txt"),
        ("export", "model/README.md"),
        ("sweep", "sweep.md"),
        ("embed", "vectors.npz"),
        ("attention", "map.png"),
    ],
)
def test_overwrite_spares_a_result_that_someone_has_changed(workplace, cli, command, changed):
    assert cli(*COMMANDS[command])[0] == cli(*COMMANDS[command], "--overwrite")[0] == 0
    with (workplace / "results" / changed).open("ab") as file:
        file.write(b"my notes")
    before = contents(workplace)
    code, _, err = cli(*COMMANDS[command], "--overwrite")
    assert (code, f"{changed} has changed" in err, contents(workplace)) == (1, True, before), err


def test_overwrite_spares_an_image_that_was_moved_and_the_record_of_a_data_set(workplace, cli):
    cli(*COMMANDS["prepare"])
    moved = min(workplace.glob("results/data/train/bars/*"))
    moved.rename(moved.parents[1] / "rows" / moved.name)
    before = contents(workplace)
    assert moved.name in cli(*COMMANDS["prepare"], "--overwrite")[2]
    assert cli("evaluate", "model", "results/data", "--json", "results/data/prepared.json", "--overwrite")[0] == 1
    assert contents(workplace) == before
