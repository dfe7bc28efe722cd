import os
import stat

from launcher.cache import cached


def test_entry_is_built_once_and_respects_the_umask():
    built, umask = [], os.umask(0o027)
    try:
        folders = {cached("shared", [__name__], built.append) for _ in range(2)}
    finally:
        os.umask(umask)
    (folder,) = folders
    assert len(built) == 1 and stat.S_IMODE(folder.stat().st_mode) & 0o777 == 0o750
