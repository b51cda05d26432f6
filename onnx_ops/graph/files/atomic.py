"""Write files so that a reader sees the old one or the whole new one."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnx_ops.errors import InputError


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
def atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch path of the same name. What is written there replaces `path` on success.

    Files written beside the scratch path, such as external data, move along with it.
    """
    target = Path(path)
    check_writable(target)
    try:
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=target.parent) as folder:
            yield Path(folder, target.name)
            files = sorted(Path(folder).iterdir(), key=lambda file: file.name == target.name)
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
