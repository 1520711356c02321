"""Writing predictions."""

import sys
from pathlib import Path

import pandas as pd

from covary._files import replacing


class TableWriter:
    def __init__(self, path: str | Path | None) -> None:
        self._path, self._pieces = path, list[pd.DataFrame]()

    def __enter__(self) -> "TableWriter":
        return self

    def write(self, text: pd.DataFrame, added: pd.DataFrame) -> None:
        self._pieces.append(pd.concat([text.reset_index(drop=True), added.reset_index(drop=True)], axis=1))

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._path is None:
            pd.concat(self._pieces).to_csv(sys.stdout, index=False)
        elif kind is None and self._path is not None:
            with replacing(Path(self._path)) as draft:
                pd.concat(self._pieces).to_csv(draft, index=False)
