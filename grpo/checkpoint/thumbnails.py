"""Small copies of the images that a run's rollouts have shown. Each is named by its content, and so stored once."""

import base64
import io
import re
import shutil
from pathlib import Path

from grpo.errors import ImageError
from grpo.files import UNFINISHED, writing
from grpo.images.files import ImageFile

FOLDER = "rollout_images"
LONGEST_EDGE = 448
NAME = re.compile(r"[0-9a-f]{32}\.jpg")


def thumbnail_name(file: ImageFile) -> str:
    return f"{file.digest:032x}.jpg"


class Thumbnails:
    def __init__(self, run: Path) -> None:
        self.path = run / FOLDER

    def add(self, file: ImageFile) -> None:
        path = self.path / thumbnail_name(file)
        if path.exists():
            return
        try:
            image = file.decode()
            image.thumbnail((LONGEST_EDGE, LONGEST_EDGE))
        except ImageError:  # the file has gone since the step used it, and a lost thumbnail need not stop the run
            return
        content = io.BytesIO()
        image.save(content, "JPEG", quality=85, comment=b"")
        with writing(path):
            self.path.mkdir(exist_ok=True)
            draft = self.path.resolve().with_name(UNFINISHED + FOLDER)
            draft.write_bytes(content.getvalue())
            draft.replace(path)

    def copy_to(self, run: Path) -> None:
        for path in filter(self._is_thumbnail, self.path.glob("*.jpg")):
            (run / FOLDER).mkdir(exist_ok=True)
            shutil.copyfile(path, run / FOLDER / path.name)

    def as_urls(self, names: list[str] | None) -> list[str]:
        """Return a `data:` URL for each of the named thumbnails that is stored."""
        paths = [self.path / name for name in names or () if NAME.fullmatch(name)]
        encoded = (base64.b64encode(path.read_bytes()).decode() for path in filter(self._is_thumbnail, paths))
        return [f"data:image/jpeg;base64,{text}" for text in encoded]

    @staticmethod
    def _is_thumbnail(path: Path) -> bool:
        return NAME.fullmatch(path.name) is not None and path.is_file() and not path.is_symlink()
