import errno
from pathlib import Path

from launcher.base import files


def test_node_local_lock_is_not_trusted_across_nodes(tmp_path, monkeypatch):
    lock = tmp_path / "lock"
    lock.touch()
    assert files.is_locked(lock) is False
    monkeypatch.setattr(files, "_mounts", lambda: {"/": "rw", str(tmp_path): "rw,localflock"})
    assert files.is_locked(lock) is None
    with files.locked(lock, patience=1) as is_exclusive:
        assert not is_exclusive


def test_read_is_retried_after_a_stale_nfs_handle(tmp_path, monkeypatch):
    errors, read = [OSError(errno.ESTALE, "Stale file handle")] * 2, Path.read_bytes

    def flaky(path):
        if errors:
            raise errors.pop()
        return read(path)

    (tmp_path / "run.json").write_text("{}")
    monkeypatch.setattr(Path, "read_bytes", flaky)
    assert files.read_bytes(tmp_path / "run.json") == b"{}"
