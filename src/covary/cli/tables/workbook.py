"""One sheet of a workbook as JSON lines: first its notes or a fault, then its rows.

This runs as a process of its own, because a damaged workbook, or one cell in the far corner of a sheet, makes the
reader ask for more memory than there is and abort.
"""

import json
import sys
from contextlib import suppress

from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum


def _text(cell: object) -> str:
    return repr(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def main(wanted: str) -> None:
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (2**32, 2**32))
    book = CalamineWorkbook.from_filelike(sys.stdin.buffer)
    about = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    names = [sheet.name for sheet in about if sheet.visible == SheetVisibleEnum.Visible]
    if wanted:
        names = [sheet.name for sheet in about if sheet.name.strip().casefold() == wanted.strip().casefold()]
        names = names or [sheet.name for position, sheet in enumerate(about, 1) if str(position) == wanted]
        if not names:
            listed = ", ".join(repr(sheet.name) for sheet in about)
            print(json.dumps({"fault": f"has no sheet {wanted!r}. --sheet takes one of {listed}."}))
            return
    sheets = [sheet for sheet in map(book.get_sheet_by_name, names) if sheet.start is not None]
    if not sheets:
        print(json.dumps({"fault": "is empty."}))
        return
    largest = max(sheet.height * sheet.width for sheet in sheets)
    sheet = next(sheet for sheet in sheets if 10 * sheet.height * sheet.width >= largest)  # not a cover page
    others = ", ".join(repr(other.name) for other in sheets if other is not sheet)
    print(json.dumps({"notes": [f"Read the sheet {sheet.name!r}, not {others}; --sheet chooses."] if others else []}))
    for line, row in enumerate(sheet.to_python(), (sheet.start or (0, 0))[0] + 1):
        print(json.dumps([line, [_text(cell) for cell in row]]))


if __name__ == "__main__":
    main(sys.argv[1])
