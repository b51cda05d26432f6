"""Write files so that a reader sees the old one or the whole new one.

A writer holds the lock `.partial-<id>.lock` for as long as it uses the folder `.partial-<id>`. The
system frees the locks of a process that dies, which tells its leftovers from work in progress.
"""

import errno
import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from onnx_ops.errors import InputError

_PREFIX, _ID_DIGITS = ".partial-", 16
# Whoever clears leftovers holds a free lock for a moment.
_SECONDS_TO_WAIT = 0.5


def check_writable(target: Path) -> None:
    try:
        if target.exists() and not target.is_file():
            raise OSError(f"it is {'a folder' if target.is_dir() else 'not a regular file'}")
        if not target.parent.is_dir():
            raise OSError(f"there is no folder {target.parent}")
        if not os.access(target if target.exists() else target.parent, os.W_OK):
            raise OSError("it is read-only")
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error


@contextmanager
def _locked(folder: Path, timeout: float, *, required: bool = False) -> Iterator[None]:
    """Hold the lock of `folder`. Afterwards, neither the folder nor the lock's file is left.

    On a file system that has no locks, go on without one, unless it is `required`.
    """
    file = folder.with_name(f"{folder.name}.lock")
    lock = FileLock(file)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if required or error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
            raise
        _delete(file)  # or a machine that has locks would take the folder for a leftover
    try:
        yield
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        # Once it is released, the file may be another's. filelock passes over an unlinked one.
        _delete(file)
        lock.release()
        if os.name == "nt":  # where an open file cannot be deleted, be it ours or another's
            _delete(file)


def _delete(file: Path) -> None:
    with suppress(OSError):
        file.unlink()


def _clear_leftovers(parent: Path) -> None:
    """Delete what writers that were killed have left in the folder `parent`."""
    for file in parent.glob(f"{_PREFIX}{'[0-9a-f]' * _ID_DIGITS}.lock"):
        with suppress(Timeout, OSError), _locked(file.with_suffix(""), timeout=0, required=True):
            pass


@contextmanager
def reserved(*paths: Path) -> Iterator[None]:
    """Keep `paths` for one run: another that reserves one of them in the meantime is refused."""
    with ExitStack() as held:
        for path in paths:
            digest = hashlib.sha256(os.fsencode(os.path.normcase(path.name))).hexdigest()
            try:
                _clear_leftovers(path.parent)
                folder = path.parent / f"{_PREFIX}{digest[:_ID_DIGITS]}"
                held.enter_context(_locked(folder, _SECONDS_TO_WAIT))
            except Timeout:
                remedy = "Wait until it has ended, or choose another file"
                raise InputError(f"another run is writing {path}", remedy=remedy) from None
            except OSError as error:
                raise InputError(f"cannot write {path}: {error.strerror or error}") from error
        yield


@contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name. What is written there replaces `path` on success.

    Files written beside the scratch path, such as external data, move along with it.
    """
    target = Path(path)
    check_writable(target)
    folder = target.parent / f"{_PREFIX}{secrets.token_hex(_ID_DIGITS // 2)}"
    try:
        _clear_leftovers(target.parent)
        with _locked(folder, timeout=-1):
            folder.mkdir(mode=0o700)
            yield folder / target.name
            files = sorted(folder.iterdir(), key=lambda file: file.name == target.name)
            for file in files:  # a full disk may show only now, so nothing is replaced yet
                check_writable(target.parent / file.name)
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
                if target.is_file():
                    shutil.copymode(target, file)
            for file in files:
                file.replace(target.parent / file.name)
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror or error}") from error
