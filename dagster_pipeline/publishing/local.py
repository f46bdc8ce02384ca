"""Publishing to a disk: build the new folder beside the old one, then exchange the two in one step."""

import ctypes
import errno
import glob
import os
import shutil
import sys
from typing import Any

from dagster_pipeline.hashing import digest_file
from dagster_pipeline.publishing.ownership import MANIFEST, REPORT, claim
from dagster_pipeline.storage.folders import LocalFolder
from dagster_pipeline.storage.store import Blob, Damaged, Store, blob_name, digest_of
from dagster_pipeline.storage.usage import has_ended

# These are hard links into the cache. Files that people edit are copies, so that an edit reaches no other output.
_LINKED = (".parquet", ".arrow", ".bin")
_AT_FDCWD, _EXCHANGE = -100, 2


def holds(folder: LocalFolder, name: str, blob: Blob) -> bool:
    try:
        return digest_file(folder.location(name)) == digest_of(blob)
    except OSError:
        return False


def replace_folder(
    store: Store, output: LocalFolder, files: dict[str, Blob], texts: dict[str, bytes], run_id: str
) -> None:
    """Files that the user put in the old folder move over to the new one."""
    parent, own_name = os.path.split(output.root)
    prefix = os.path.join(parent, f".{own_name}.tokenloom-")
    for abandoned in glob.glob(glob.escape(prefix) + "*"):
        if has_ended(abandoned.removeprefix(prefix)):
            shutil.rmtree(abandoned, ignore_errors=True)
    staging = LocalFolder(prefix + run_id)
    try:
        for name, blob in files.items():
            _place(store, staging, name, blob)
        for name, text in texts.items():
            staging.write(name, text)
        with output.failures("replace", ""):
            while (previous := claim(output)) is None:
                if _moved_into_place(staging.root, output.root):
                    return
            for name in _users_files(output, previous) - files.keys():
                staging.link(name, output.location(name))
            shutil.copymode(output.root, staging.root)
            _exchange(staging.root, output.root)
    finally:
        shutil.rmtree(staging.root, ignore_errors=True)


def _place(store: Store, staging: LocalFolder, name: str, blob: Blob) -> None:
    if isinstance(store.folder, LocalFolder) and name.endswith(_LINKED) and store.folder.exists(blob_name(blob)):
        staging.link(name, store.folder.location(blob_name(blob)))
        if not holds(staging, name, blob):
            raise Damaged(f"The cached file {blob} is damaged.")
    else:
        staging.write(name, store.get(blob))


def _users_files(output: LocalFolder, manifest: dict[str, Any]) -> set[str]:
    """Read again if another build published meanwhile, as its files are not the user's."""
    while True:
        names = output.entries().keys() - {MANIFEST, REPORT, *manifest["files"]}
        if (latest := claim(output) or manifest) == manifest:
            return names
        manifest = latest


def _moved_into_place(staging: str, path: str) -> bool:
    try:
        os.rename(staging, path)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _exchange(staging: str, path: str) -> None:
    """Where the system cannot exchange folders, as on NFS, the output is absent between two renames."""
    old, new = os.fsencode(path), os.fsencode(staging)
    if sys.platform == "darwin" and ctypes.CDLL(None).renamex_np(new, old, _EXCHANGE) == 0:
        return
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    if renameat2 and renameat2(_AT_FDCWD, new, _AT_FDCWD, old, _EXCHANGE) == 0:
        return
    aside = f"{staging}.previous"
    os.rename(path, aside)
    try:
        os.rename(staging, path)
    except OSError:
        os.rename(aside, path)
        raise
    os.rename(aside, staging)
