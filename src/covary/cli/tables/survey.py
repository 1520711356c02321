"""The conventions of a whole file, which a piece of it may not show."""

from collections.abc import Callable, Iterator
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from covary.cli.tables import dates, numbers
from covary.cli.tables.cells import MISSING, count, filled, narrowed, present
from covary.cli.tables.pieces import Piece
from covary.cli.tables.sources import Source

Question = Literal["point", "dayfirst", "codes"]


def _code_votes(cells: pa.Array) -> tuple[int, int]:
    """How many cells are codes like EU, among which NA is one too, and how many are not."""
    codes = count(pc.match_substring_regex(cells, "^[A-Z]{2}$"))
    return codes, filled(cells) - codes


_VOTES: dict[Question, Callable[[pa.Array], tuple[int, int]]] = {
    "point": lambda cells: numbers.decimal_votes(numbers.strip_units(cells)[0]),
    "dayfirst": dates.order_votes,
    "codes": _code_votes,
}


class Survey:
    """Decides each convention, such as the decimal mark, once, reading ahead as needed, so that all pieces agree."""

    def __init__(self, source: Source, pieces: Callable[[], Iterator[Piece]]) -> None:
        self.source = source
        self._ahead = {question: pieces() for question in _VOTES}
        self._answers: dict[Question, dict[int, bool]] = {question: {} for question in _VOTES}
        self._met: dict[tuple[int, object], int] = {}

    def answer(self, question: Question, column: int, borrow: bool = True) -> bool | None:
        """What the column's own cells say, or else what the other columns agree on."""
        answers = self._answers[question]
        while column not in answers and (piece := next(self._ahead[question], None)):
            for other, cells in enumerate(piece.columns):
                if other not in answers:
                    yes, no = _VOTES[question](narrowed(present(cells, MISSING, self.source.reading.na)))
                    if yes or no:
                        answers[other] = yes >= no
        others = set(answers.values())
        return answers.get(column, others.pop() if borrow and len(others) == 1 else None)

    def is_first(self, topic: object, column: int, line: int) -> bool:
        """Whether the piece that starts at this line is the first to raise the topic, and so the one to warn of it."""
        return self._met.setdefault((column, topic), line) == line
