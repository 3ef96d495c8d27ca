"""The folders that a build takes settings from, and its notes of what it followed, which `llmc inspect` shows."""

from pathlib import Path

from llmc.base.errors import brief


class Followed:
    def __init__(self, checkpoint: Path, adapter: Path | None = None) -> None:
        self.checkpoint, self.adapter = checkpoint, adapter
        # an adapter's own files come first
        self.folders = [adapter, checkpoint] if adapter else [checkpoint]
        self.files: dict[str, list[str]] = {}

    def note(self, file: Path | str, **settings: object) -> None:
        """Settings that are None are left out."""
        # One folder may lie inside the other.
        homes = [folder for folder in self.folders if Path(file).is_relative_to(folder)]
        home = max(homes, key=lambda folder: len(folder.parts))
        name = ("" if home == self.checkpoint else "adapter/") + Path(file).relative_to(home).as_posix()
        notes = self.files.setdefault(name, [])
        notes += [f"{key}: {_shown(value)}" for key, value in settings.items() if value is not None]


def _shown(value: object) -> str:
    return value if isinstance(value, str) else brief(value, 200)
