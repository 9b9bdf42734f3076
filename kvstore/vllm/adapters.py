"""Being sure of an adapter's bytes. vLLM knows it only by a name, an id and a path."""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from kvstore.adapters import FILES, adapter_version, version_in
from kvstore.errors import KVMeshError

Stamp = tuple[tuple[int, int, int], ...]


class AdapterLoad(NamedTuple):
    """A rank read these files into the adapter with this id."""

    id: int
    path: str
    files: Stamp | None


def stamp(path: str) -> Stamp | None:
    """It changes whenever the files do."""
    try:
        stats = [Path(path, name).stat() for name in FILES]
    except OSError:
        return None
    return tuple((stat.st_ino, stat.st_size, stat.st_ctime_ns) for stat in stats)


class Adapters:
    """An adapter shares if the files that the ranks loaded have the digest that names their folder.

    Distrust is for good, since vLLM's own cache keeps what it computed under that path.
    """

    def __init__(self) -> None:
        self._verified: defaultdict[str, set[Stamp]] = defaultdict(set)
        self._loaded: dict[int, AdapterLoad] = {}
        self._distrusted: set[str] = set()

    def verify(self, adapter: Any) -> str | None:
        """The adapter's digest, if it is the one claimed. This reads files."""
        path = adapter.lora_path
        claimed = version_in(Path(path).name)
        if claimed is None or adapter.is_3d_lora_weight or path in self._distrusted:
            return None
        files = stamp(path)
        if files not in self._verified[path]:
            try:
                sound = adapter_version(Path(path)) == claimed
            except (OSError, KVMeshError):
                sound = False
            if not (sound and files and files == stamp(path)):
                self._distrusted.add(path)
                return None
            self._verified[path].add(files)
        return claimed

    def note(self, load: AdapterLoad) -> None:
        self._loaded[load.id] = load

    def ran_as_verified(self, adapter: Any) -> bool:
        """Ask after each step that used the adapter. This reads no files."""
        load, path = self._loaded.get(adapter.lora_int_id), adapter.lora_path
        if load is None or load.path != path or load.files not in self._verified[path]:
            self._distrusted.add(path)
        return path not in self._distrusted
