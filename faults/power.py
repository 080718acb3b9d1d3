"""What a disk may hold after a power cut, given the syncs so far.

A file's bytes are safe once the file is synced, and its name once its folder is. Anything else may
or may not have reached the disk, in any order.
"""

import contextlib
import os
import stat


class Disk:
    """Treats what is now under `root` as durable. Call `sync` just before each real sync."""

    def __init__(self, root):
        self._root, self._synced, self._held = root, {}, {}
        for path in [root, *root.rglob("*")]:
            self.sync(path)

    def close(self):
        for descriptor in self._held.values():
            os.close(descriptor)

    def _node(self, path):
        descriptor = os.open(path, os.O_RDONLY)
        status = os.fstat(descriptor)
        node = status.st_ino, stat.S_ISDIR(status.st_mode)
        # While it is open, no new file can be given its inode.
        if self._held.setdefault(node, descriptor) != descriptor:
            os.close(descriptor)
        return node

    def _now(self, node):
        path = f"/proc/self/fd/{self._held[node]}"
        if not node[1]:
            with open(path, "rb") as file:
                return file.read()
        entries = {}
        with contextlib.suppress(FileNotFoundError):
            for name in os.listdir(path):
                with contextlib.suppress(FileNotFoundError):
                    entries[name] = self._node(f"{path}/{name}")
        return entries

    def sync(self, path):
        node = self._node(path)
        self._synced[node] = self._now(node)

    def after_a_cut(self, name_survives, bytes_survive):
        """Returns the tree as nested dicts. Each function says if one unsynced change was kept."""

        def visit(node):
            if not node[1]:
                return self._now(node) if bytes_survive() else self._synced.get(node, b"")
            synced, now = self._synced.get(node, {}), self._now(node)
            names = sorted(synced | now)
            kept = {name: (now if name_survives() else synced).get(name) for name in names}
            return {name: visit(child) for name, child in kept.items() if child}

        return visit(self._node(self._root))


def write_out(tree, path):
    if isinstance(tree, bytes):
        path.write_bytes(tree)
        return
    path.mkdir()
    for name, child in tree.items():
        write_out(child, path / name)
