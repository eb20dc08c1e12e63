import errno
import hashlib
import shutil

import pytest

from nncc.errors import NnccError
from nncc.project.folder import LEDGER, drift, write_folder

OLD = {"same": [b"s"], "src/a": [b"1"], "gone/b": [b"2"], "manifest.json": [b"old"]}
NEW = {"same": [b"s"], "src/a": [b"3", b"4"], "src/c": [b"5"], "manifest.json": [b"new"]}


def contents(root):
    return {str(p.relative_to(root)): p.is_file() and p.read_bytes() for p in root.rglob("*")}


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path / "out", OLD)
    return tmp_path / "out"


def test_an_update_equals_a_fresh_folder_and_keeps_the_users_files(folder, tmp_path):
    write_folder(tmp_path / "a" / "b", NEW)
    (folder / "src" / "mine").write_bytes(b"m")
    before = (folder / "same").stat()
    write_folder(folder, NEW)
    assert contents(folder) == contents(tmp_path / "a" / "b") | {"src/mine": b"m"}
    assert (folder / "same").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.parametrize(("path", "why"), [("src/a", "edited"), ("src/c", "not by nncc")])
def test_only_force_overwrites_the_users_work(folder, path, why):
    (folder / path).write_bytes(b"mine")
    before = contents(folder)
    with pytest.raises(NnccError, match=f"{path} .{why}"):
        write_folder(folder, NEW)
    assert contents(folder) == before
    write_folder(folder, NEW, force=True)
    assert drift(folder, NEW, lambda path: False) == []


def test_an_edited_stale_file_is_kept(folder):
    (folder / "gone/b").write_bytes(b"mine")
    assert "gone/b" in write_folder(folder, NEW)[0]
    assert (folder / "gone/b").read_bytes() == b"mine"


def test_the_ledger_reaches_nothing_outside(folder, tmp_path):
    (tmp_path / "precious").write_bytes(b"p")
    (folder / "link").symlink_to(tmp_path)
    with (folder / LEDGER).open("a") as ledger:
        for path in ("../precious", "link/precious", tmp_path / "precious"):
            ledger.write(f"{hashlib.sha256(b'p').hexdigest()}  {path}\n")
    write_folder(folder, NEW, force=True)
    assert (tmp_path / "precious").exists()


@pytest.mark.parametrize("target", ["out", "new/nested"])
def test_a_full_disk_changes_nothing(folder, tmp_path, target):
    def fills_the_disk():
        yield b"x"
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(tmp_path)
    with pytest.raises(NnccError, match="No space left"):
        write_folder(tmp_path / target, NEW | {"weights.bin": fills_the_disk()})
    assert contents(tmp_path) == before


@pytest.mark.parametrize("moves", range(9))
def test_an_interrupt_at_any_move_puts_the_old_files_back(folder, monkeypatch, moves):
    calls, move, before = iter(range(99)), shutil.move, contents(folder)

    def interrupted(source, target):
        if next(calls) == moves:
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(shutil, "move", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_folder(folder, NEW)
    assert contents(folder) == before


def test_drift_names_each_difference(folder):
    (folder / "same").unlink()
    assert drift(folder, NEW, lambda path: path == "x") == [
        "gone/b is stale",
        "manifest.json differs",
        "same is missing",
        "src/a differs",
        "src/c is missing",
    ]


def test_a_file_is_no_folder(folder):
    with pytest.raises(NnccError, match="cannot write"):
        write_folder(folder / "same", NEW, force=True)
