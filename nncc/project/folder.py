"""Writes a project's folder all or nothing, and harms no file that is the user's.

A ledger lists what nncc wrote, in the format of sha256sum. A file is nncc's to replace or remove
only while it matches the ledger.
"""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from nncc.errors import NnccError
from nncc.project.weights import Chunk

LEDGER = "generated.sha256"

# By path. Each is iterated once, in order, so a large file need not be held whole.
Files = Mapping[str, Iterable[Chunk]]


def write_folder(directory: Path, files: Files, *, force: bool = False) -> list[str]:
    """Returns notes. Files that do not change keep their times, so that make rebuilds little."""
    missing = [folder for folder in (directory, *directory.parents) if not os.path.lexists(folder)]
    with _reporting(directory):
        try:
            directory.parent.mkdir(parents=True, exist_ok=True)
            # On the project's own file system, so that what follows the writing is only renaming.
            parent = directory.parent if missing else directory
            with tempfile.TemporaryDirectory(prefix=".nncc-", dir=parent) as scratch:
                new = Path(scratch) / "new"
                digests = {path: _write(new / path, chunks) for path, chunks in files.items()}
                ledger = "".join(f"{digests[path]}  {path}\n" for path in sorted(digests))
                _write(new / LEDGER, [ledger.encode()])
                if not missing:
                    return _update(directory, new, digests, force)
                new.rename(directory)
                return []
        except BaseException:
            for folder in missing[1:]:
                with suppress(OSError):
                    folder.rmdir()
            raise


def write_files(files: Mapping[Path, Iterable[Chunk]]) -> None:
    """Replace some files of one folder, all or none."""
    first = next(iter(files))
    with _reporting(first), tempfile.TemporaryDirectory(prefix=".nncc-", dir=first.parent) as top:
        for path, chunks in files.items():
            _write(Path(top) / "new" / path.name, chunks)
        _move_in(first.parent, Path(top) / "new", [path.name for path in files])


def drift(directory: Path, files: Files, trusted: Callable[[str], bool]) -> list[str]:
    """How the folder differs from `files`. Trusted paths need only match the ledger."""
    with _reporting(directory, "read"):
        ledger = _read_ledger(directory)
        wanted = {path: digest for path, digest in ledger.items() if trusted(path)}
        wanted |= {path: _digest(chunks) for path, chunks in files.items()}
        found = {path: _digest_of(directory / path) for path in sorted(wanted | ledger)}
    return [
        f"{path} {'is stale' if path not in wanted else 'differs' if digest else 'is missing'}"
        for path, digest in found.items()
        if digest != wanted.get(path)
    ]


def _update(directory: Path, new: Path, digests: Mapping[str, str], force: bool) -> list[str]:
    ledger = _read_ledger(directory)
    found = {path: _digest_of(directory / path) for path in sorted({*ledger, *digests})}
    changed = [path for path, digest in found.items() if digest != digests.get(path)]
    theirs = [] if force else [p for p in changed if found[p] not in (None, ledger.get(p))]
    if not ledger and not force and os.path.lexists(directory / LEDGER):
        theirs.append(LEDGER)
    if conflicts := [path for path in theirs if path in digests or path == LEDGER]:
        listed = ", ".join(f"{p} ({'edited' if p in ledger else 'not by nncc'})" for p in conflicts)
        raise NnccError(
            f"refusing to overwrite in {directory}: {listed}",
            hint="choose another folder, or add --force",
        )
    # The manifest is always renewed: it is the target of the depfile.
    last = [LEDGER, "manifest.json"]
    moves = [path for path in changed if path not in theirs + last]
    _move_in(directory, new, moves + [path for path in last if (new / path).exists()])
    for folder in sorted({f for path in moves for f in Path(path).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (directory / folder).rmdir()  # if its last file was stale
    return [
        f"{path} is no longer part of the project, but was edited and is kept" for path in theirs
    ]


def _move_in(directory: Path, new: Path, paths: list[str]) -> None:
    """A path that `new` lacks is removed. If anything interrupts, the old files are put back."""
    old, started = new.with_name("old"), []
    old.mkdir()
    try:
        for index, path in enumerate(paths):
            target, kept = directory / path, old / str(index)
            if target.is_dir() and not target.is_symlink():
                raise NnccError(f"{target} is a folder, where a file belongs")
            started.append((target, kept if os.path.lexists(target) else None))
            with suppress(FileNotFoundError):
                shutil.move(target, kept)
            if (new / path).exists():
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(new / path, target)
    except BaseException:
        for target, previous in reversed(started):
            with suppress(OSError):
                target.unlink() if previous is None else shutil.move(previous, target)
        raise


def _read_ledger(directory: Path) -> dict[str, str]:
    """A ledger may have come from anywhere, so only paths inside the folder count."""
    if not (directory / LEDGER).is_file():
        return {}
    lines = (directory / LEDGER).read_text("utf-8", "replace").splitlines()
    entries = {line[66:]: line[:64] for line in lines if line[64:66] == "  " and line.isprintable()}
    root = Path(os.path.realpath(directory))
    return {
        path: digest
        for path, digest in entries.items()
        if Path(os.path.realpath((root / path).parent)).is_relative_to(root)
    }


def _write(path: Path, chunks: Iterable[Chunk]) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        return _digest(chunks, file.write)


def _digest(chunks: Iterable[Chunk], also: Callable[[Chunk], object] = len) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
        also(chunk)
    return digest.hexdigest()


def _digest_of(path: Path) -> str | None:
    if not path.is_file():
        return "not a file" if os.path.lexists(path) else None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _reporting(path: Path, verb: str = "write") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NnccError(f"cannot {verb} {path}: {error.strerror or error}") from None
