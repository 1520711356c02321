"""A table gives the same values however it was saved, or a message that says where and what to do."""

import bz2
import csv
import datetime as dt
import errno
import gzip
import io
import lzma
import subprocess
import sys
from contextlib import suppress

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.shared import SHARED, needs_shared
from support.tables import SCRAPS

from covary.cli.tables import Reading, TableWriter, options, read_table, stream_table
from covary.cli.tables.files import File
from covary.errors import TableError

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("tables") / "table"


@pytest.fixture(scope="module")
def read(path):
    def read(content, **flags):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, Reading(**flags))

    return read


def values(table):
    return {name: [None if pd.isna(v) else v for v in table.column(name).values] for name in table.names}


def column(read, cells, **flags):
    return read("i\tx\n" + "".join(f"{i}\t{cell}\n" for i, cell in enumerate(cells)), **flags).column("x")


@quick
@given(
    rows=st.lists(
        st.tuples(
            st.dates(dt.date(1950, 1, 1), dt.date(2049, 1, 1)),
            st.floats(allow_nan=False, allow_infinity=False),
            st.sampled_from(["café", "a, b", "x;y", 'say "hi"', "two\nlines", "None"]),
        ),
        max_size=6,
    ),
    separator=st.sampled_from(",;\t| "),
    decimal=st.sampled_from(".,"),
    spelling=st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d-%b-%y", "%B %d, %Y", "%Y%m%d"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]),
    end=st.sampled_from(["\n", "\r\n", "\r"]),
    above=st.sampled_from(["", "Annual report\n\n", '# a, "b\n#\n', "```\n"]),
    below=st.sampled_from(["", "\n\n", "Source: our own measurements\n", "# end\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    pack=st.sampled_from([bytes, gzip.compress]),
)
def test_a_dressed_table_equals_the_clean_one(
    read, rows, separator, decimal, spelling, encoding, end, above, below, quoting, pack
):
    rows = [*rows, (dt.date(2024, 1, 31), 0.25, "plain")]
    text = io.StringIO()
    cells = [(day.strftime(spelling), repr(x).replace(".", decimal), label) for day, x, label in rows]
    csv.writer(text, delimiter=separator, lineterminator="\n", quoting=quoting).writerows([("day", "x", "c"), *cells])
    table = read(pack((above + text.getvalue() + below).replace("\n", end).encode(encoding)))
    days, xs, labels = map(list, zip(*rows, strict=True))
    assert values(table) == {"day": list(map(pd.Timestamp, days)), "x": xs, "c": labels}


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ("sep=;\nx;y\n1;2\n3;5", "line 1"),
        (" x , y ,\n1, 2,\n,,\n3, 5,\n", "empty: line 3"),
        ("Report,\n,\nx,y\n1,2\n3,5\nTotal,7\n", "footer: line 6"),
        ("Exported,2023-05-25\nx,y\n1,2\n3,5\n", "title: line 1"),
        ("Inputs,Outputs\nx,y\n(m),kg\n1,2\n3,5\n", "units: line 3"),
        ("# x y\n1.0e+00 2.0e+00\n3.0e+00 5.0e+00\n", "names from a comment"),
        ("#x\ty\n1\t2\n#4\t4\n3\t5\n", "comment: line 3"),
        ("x,y\n1,2\nx,y\n3,5\n", "repeat"),
        (",x,,y\n0,1,,2\n1,3,,5\n", "numbers the rows"),
        ('"x" "y"\n"1" 1 2\n"2" 3 5\n', "numbers the rows"),
        ("x y\n1 2\n3 5 Provisional\n", "remark after the last cell: line 3"),
        ("x,y\n1,2\n3,5\nx is estimated,y is not final\n", "footer: line 4"),
        ("x\ty\n5s\t10n\n1\t2\n3\t5\n", "units: line 2"),
        ("#x y\n#sec degT\n1 2\n3 5\n", "units: line 2"),
        ("#10. A remark\n# x;y\n1;2\n3;5\n", "names from a comment"),
        ("| x | y |\n|---|---|\n| 1 | 2 |\n| 3 | 5 |\n", "line 2"),
    ],
)
def test_what_surrounds_the_data_is_skipped_with_a_note(read, content, note):
    table = read(content)
    assert values(table) == {"x": [1, 3], "y": [2, 5]}
    assert note in " ".join(table.notes)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("1,5;2\n3;5\n", {"column_1": [1.5, 3], "column_2": [2, 5]}),
        ("x\n1,5\n2,25\n", {"x": [1.5, 2.25]}),
        ("wind speed\n1\n2\n", {"wind speed": [1, 2]}),
        ("x,x,y\n1,2,3\n4,5\n", {"x": [1, 4], "x_2": [2, 5], "y": [3, None]}),
        ("a;b\n1,234;0,5\n", {"a": [1.234], "b": [0.5]}),
        ("a\tb\n1,234\t0.5\n", {"a": [1234], "b": [0.5]}),
        ("a,b\nred,big\nblue,small\n", {"a": ["red", "blue"], "b": ["big", "small"]}),
        ("#,colour\n1,#f00\n2,#0f0\n", {"#": [1, 2], "colour": ["#f00", "#0f0"]}),
        ("c,x\n#f00,1\nTotal,2\nTotal,3\n", {"c": ["#f00", "Total", "Total"], "x": [1, 2, 3]}),
        ("Height,12,\n,,\nc,x,y\na,1,2\nb,3,5\n", {"c": ["a", "b"], "x": [1, 3], "y": [2, 5]}),
        ("Date,y\n45322,1\n", {"Date": [pd.Timestamp("2024-01-31")], "y": [1]}),
        ("c,<18,65+\na,1,2\n", {"c": ["a"], "<18": [1], "65+": [2]}),
        ("c,x,y\na,<1,<2\nb,3,4\n", {"c": ["a", "b"], "x": [0.5, 3], "y": [1, 4]}),
        ("x,y\n#N/A,1\n2,3\n", {"x": [None, 2], "y": [1, 3]}),
    ],
)
def test_awkward_tables(read, content, expected):
    assert values(read(content)) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234.5", "\u22122", "(3)", "4-", "-.18", "1,23,456", "1.5D+02"], [1234.5, -2, -3, -4, -0.18, 123456, 150]),
        (["1.234,5", "1\xa0234,5", "1'234", "\uff11\uff12"], [1234.5, 1234.5, 1234, 12]),
        (["$1,200.50", "-$3", "($4)"], [1200.5, -3, -4]),
        (["12,5 %", "7%"], [12.5, 7]),
        (["1", "***", "?", "#N/A", "-", "NA", "None", "n/a", "."], [1] + [np.nan] * 8),
        (["18.00.00", "18.05.24", "6:30 pm", "12:00 AM"], [18, 18.09, 18.5, 0]),
    ],
)
def test_spellings_of_numbers_and_times(read, cells, expected):
    np.testing.assert_array_equal(column(read, cells).values, expected)


def test_spellings_of_dates(read):
    spellings = {
        "2024-03": "2024-03-01",
        "Mar-24": "2024-03-01",
        "2024-Q2": "2024-04-01",
        "Sunday, March 3rd, 2024": "2024-03-03",
        "31/01/58 1:05 PM": "1958-01-31 13:05",
        "2024-01-31T12:00:00.25Z": "2024-01-31 12:00:00.25",
        "2024-01-31 12:00+05:30": "2024-01-31 06:30",
        "20240131T120000-0800": "2024-01-31 20:00",
        "Wed, 31 Jan 2024 12:00:00 CET": "2024-01-31 11:00",
        "1659-01-01": "1659-01-01",
        "2020-W53": "2020-12-28",
        "2025W01-3": "2025-01-01",
        "1973 M02": "1973-02-01",
        "20160101:0010": "2016-01-01 00:10",
        "2020-01-01T06:00/2020-02-01T06:00": "2020-01-01 06:00",
        "2021 Q1 (p)": "2021-01-01",
    }
    assert column(read, spellings).values.tolist() == list(map(pd.Timestamp, spellings.values()))


@pytest.mark.parametrize(
    ("cells", "expected", "warning"),
    [
        (
            ["0", "<1", "<1", "<1", "> 90", "<-2"],
            [0, 0.5, 0.5, 0.5, 90, -2],
            "'<1' (5 of 6 rows, from line 3) is a bound",
        ),
        (["1.5*", "2#", "3 p", "4E", "5 (est.)", "6[1]", "7†", "8.5¹", "9"], [1.5, 2, 3, 4, 5, 6, 7, 8.5, 9], "flags"),
        (["1,5 e", "2,25", ": c", ":", "[x]", "(D)", "MM"], [1.5, 2.25] + [np.nan] * 5, "flags"),
        ([*"12345", "X"], [1, 2, 3, 4, 5, np.nan], "'X' (1 of 6 rows, from line 7) for a missing value"),
    ],
)
def test_bounds_and_flags_are_read_with_a_warning(read, cells, expected, warning):
    parsed = column(read, cells)
    np.testing.assert_array_equal(parsed.values, expected)
    assert warning in parsed.warnings[0]


@pytest.mark.parametrize(
    "cells", [["<=50K", ">50K"], ["<5", ">5"], ["3*", "4*"], ["0", "<1", "1-5", ">5"], ["1a", "1b", "2a"]]
)
def test_classes_that_resemble_bounds_or_flags_stay_categories(read, cells):
    assert column(read, cells).values.tolist() == cells


@pytest.mark.parametrize("cell", ["3k", "3M", "3b", "3 million", "10²", "3 4"])
def test_what_changes_a_value_is_not_dropped_as_a_flag(read, cell):
    with pytest.raises(TableError, match="not a finite number"):
        column(read, ["1", "2", cell])


@pytest.mark.parametrize("rows", [2, 9000])
@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", "Année,Température,Débit"),
        ("cp1252", "site,Temp (°C),PM µg/m³"),
        ("cp1252", "x,£,Price in €"),
        ("cp1251", "Город,Температура,Цена"),
        ("cp932", "年月日,平均気温,データ"),
        ("gbk", "城市,温度,销售额"),
        ("utf-8", "°C,€,±"),
        ("utf-16-le", "Город,°C,x"),
    ],
)
def test_the_encoding_is_found_and_a_guess_is_named(read, encoding, names, rows):
    table = read((names + "\n1,2.5,3" * rows).encode(encoding))
    assert ",".join(table.names) == names
    assert table.notes == [f"Read the text as {encoding}; --encoding says otherwise."] * ("utf" not in encoding)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_late_accent_decides_the_encoding(read, encoding):
    assert values(read(("x,c\n" + "1,Bern\n" * 20_000 + "2,Genève\n").encode(encoding)))["c"][-1] == "Genève"


@pytest.mark.parametrize("pack", [gzip.compress, bz2.compress, lzma.compress])
def test_compression_is_found_from_the_content(read, tmp_path, pack):
    frame = pd.DataFrame({"x": [1, 2], "y": [3, 5]})
    assert values(read(pack(frame.to_parquet()))) == values(read(pack(b"x,y\n1,3\n2,5"))) == frame.to_dict("list")
    (path := tmp_path / "unpacked.csv.gz").write_text("x,y\n1,3\n2,5")
    assert values(read_table(path, Reading())) == frame.to_dict("list")


def test_parquet_s_types_are_kept(read):
    zoned = pd.to_datetime(["2024-01-31 12:00", None]).tz_localize("Europe/Berlin")
    frame = pd.DataFrame({"t": zoned, "p": pd.period_range("2024-01", periods=2, freq="M"), "i": [20240131, 20240201]})
    frame = frame.assign(d=pd.to_timedelta([1, 2], "min"), c=pd.Categorical(["a", None]), f=np.float32([0.1, 1.234]))
    days = list(map(pd.Timestamp, ["2024-01-31 11:00", "2024-01-01", "2024-02-01", "2024-01-31"]))
    expected = {"t": [days[0], None], "p": days[1:3], "i": [days[3], days[2]], "d": [60, 120], "c": ["a", None]}
    assert values(read(frame.to_parquet())) == expected | {"f": [0.1, 1.234]}


def test_reading_imports_no_torch(path):
    path.write_text("x,y\n1,2\n")
    script = (
        "from covary.cli.tables import *; import sys; read_table(sys.argv[1], Reading()); exit('torch' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


@pytest.mark.parametrize(("separator", "remarks"), [(" ", 1), (" ", 9), (",", 1)])
def test_a_remark_after_a_row_is_ignored_even_below_missing_cells(read, separator, remarks):
    content = "x y z\n" + "7 2 ---\n" * (9 - remarks) + "7 2 3.5* Provisional\n" * remarks
    table = read(content.replace(" ", separator))
    assert values(table) == {"x": [7] * 9, "y": [2] * 9, "z": [None] * (9 - remarks) + [3.5] * remarks}
    assert "remark" in table.notes[0]


def test_na_is_a_category_only_among_codes(read):
    assert column(read, ["EU", "NA", "None", "AS", ""]).values.tolist() == ["EU", "NA", "None", "AS", None]
    assert column(read, ["clay", "NA", "NA"]).values.tolist() == ["clay", None, None]
    assert column(read, ["clay", "NA", "None"]).values.tolist() == ["clay", None, "None"]
    assert read("i\tx\n0\t1\n1\t2.0\n2\t3+\n").column("X", "category").values.tolist() == ["1", "2", "3+"]


@pytest.mark.parametrize("code", ["-99.99", "-200", "9999", "-1"])
def test_a_sentinel_draws_a_warning_and_na_removes_it(read, code):
    cells = [*map(str, range(10, 30))]
    assert not column(read, cells).warnings
    assert f"--na={code}" in column(read, [*cells, code, code]).warnings[0]
    assert column(read, [*cells, f"{float(code):.3f}", "0.5"], na=(code,)).values.isna().sum() == 1


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("x,y\n01/02/2024,1\n", "line 2: '01/02/2024'.*--day-first"),
        ("x,y\n13/02/2024,1\n02/13/2024,1\n", "line 3: '02/13/2024'.*--month-first"),
        ("x,y\n2024-02-30,1\n", "line 2.*not a date"),
        ("x;y\n1,234;1\n", "line 2: '1,234'.*--decimal"),
        ("x;y\n1.234;1\n", "line 2: '1.234'.*--decimal"),
        ("x;y\n1,5;1\n2,5;1\n2.5;1\n", "line 4: '2.5'.*--decimal"),
        ("x,y\nabout 3,1\n2,2\n3,3\n", "line 2: 'about 3'.*--na.*--category"),
        ("x,y\n2,a\n3,b\noops,c\n", "line 4: 'oops'"),
        ("x,y\n2,1\ninf,2\n", "line 3: 'inf'.*finite"),
        ("x,y\n2 kg,1\n3 kg,1\n4 g,2\n", "line 4: '4 g'"),
        ("x,y\n1,2\n1,2\n1,2,3\n", "line 4.*3 cells"),
        ("x,y\n1,2,3\n4,5,7\n", "line 2.*3 cells"),
        ("x y z\n1 2 3\n1 2\n1 2 3\n", "line 3.*2 cells"),
        ('x,y\n1,"a\n2,b\n3,c\n', "line 2.*quote"),
        ("0,1,2\n0.5,0.1,0.7\n", "line 1.*--no-header"),
        ("c x\na 1\nNew York 3\nb 2\n", "line 3.*3 cells"),
        ("x,c\n1,a\n2,b\n3,Paris, Texas\n", "line 4.*3 cells"),
        (b"x,y\n1,\x98 \x81\n\n", "--encoding"),
        ("x,y\n", "no rows"),
        ("", "empty"),
        ('[{"x": 1}]', "not a table"),
        (b"PK\x03\x04junk", "workbook"),
        (gzip.compress(b"x,y\n1,2\n", mtime=0)[:-6], "damaged"),
        pytest.param("1," * 10_001 + "1", "10,000 columns", id="wide"),
        pytest.param("x,y\n1," + "a" * 140_000, "characters in a cell", id="long"),
    ],
)
def test_a_fault_is_reported_with_its_place_and_the_way_out(read, content, message):
    with pytest.raises(TableError, match=message):
        values(read(content))


def test_flags_settle_what_the_file_does_not(read):
    table = read("d;x\n01/02/2024;1,234\n", dayfirst=False, decimal=".")
    assert values(table) == {"d": [pd.Timestamp("2024-01-02")], "x": [1234]}
    assert read("0,1,2\n5,1,7\n", header=True).names == ("0", "1", "2")
    assert len(read("x,y\n1,2\n", header=False)) == 2
    assert table.find(" X") == table.find("2") == "x"


def test_the_limit_on_bytes_counts_them_unpacked(read, monkeypatch):
    monkeypatch.setattr(options, "WHOLE", options.WHOLE._replace(bytes=1000))
    with pytest.raises(TableError, match="1,000 bytes"):
        read(gzip.compress(b"1,2\n" * 1000))


def test_workbooks_and_parquet_equal_the_text(read):
    frame = pd.DataFrame({"d": pd.to_datetime(["2024-01-02", None]), "x": [1.234, 0.1 + 0.2], "c": ["a", "b"]})
    expected = values(read(frame.to_csv(index=False)))
    assert values(read(frame.to_parquet(), decimal=",")) == expected
    book, saved = openpyxl.Workbook(), io.BytesIO()
    for row in [["Title"], [], [None, "d", "x", "c"], [None, dt.date(2024, 1, 2), 1.234, "a"], [None, None, 2, "b"]]:
        book.active.append(row)
    book.create_sheet("Other").append([1])
    book.save(saved)
    table = read(saved.getvalue())
    assert values(table) == expected | {"x": [1.234, 2]}
    assert table.lines.tolist() == [4, 5] and "Other" in table.notes[0]
    with pytest.raises(TableError, match="'Sheet', 'Other'"):
        read(saved.getvalue(), sheet="Data")


def test_a_later_piece_decides_for_the_earlier_ones(monkeypatch):
    monkeypatch.setattr(options, "PIECE_ROWS", 40)
    content = "d;x\n" + "01/02/2024;1.234\n" * 100 + "31/01/2024;0,5\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content.encode())))
    pieces = list(stream_table("-", Reading(), ["d", "x"]))
    assert len(pieces) > 1
    assert np.concatenate([piece.lines for piece in pieces]).tolist() == list(range(2, 103))
    assert values(pieces[0]) == {"d": [pd.Timestamp("2024-02-01")] * 40, "x": [1234] * 40}


def test_a_headerless_file_matches_a_headerless_model(path):
    path.write_text("red,,a\nblue,,b\n")
    (piece,) = stream_table(path, Reading(), ["column_1", "column_3"])
    assert piece.column("column_3").values.tolist() == ["a", "b"]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz", "out.parquet"])
def test_what_is_written_reads_back(tmp_path, name):
    labels = ["=1+1", "@a", "-b", "# c", 'd,"e"\nf']
    text = pd.DataFrame({"=c": labels, "Mean": ["-1.5", "+2", "", "3", "4"]})
    added = pd.DataFrame({"mean": [0.1 + 0.2, np.nan, -1e-300, 1, 2]})
    with TableWriter(tmp_path / name) as writer:
        writer.write(text[:2], added[:2])
        writer.write(text[2:], added[2:])
    expected = {"=c": labels, "Mean": [-1.5, 2, None, 3, 4], "mean_2": [0.1 + 0.2, None, -1e-300, 1, 2]}
    assert values(read_table(tmp_path / name, Reading())) == expected


def test_no_written_cell_is_a_formula(capsys):
    with TableWriter(None) as writer:
        writer.write(pd.DataFrame({"+x": ["-1.5", "-1,5", "-1+1", "\ta"]}), pd.DataFrame({"y": ["=a", "b", None, "@"]}))
    rows = list(csv.reader(io.StringIO(capsys.readouterr().out)))
    assert rows == [["'+x", "y"], ["-1.5", "'=a"], ["-1,5", "b"], ["'-1+1", ""], ["'\ta", "'@"]]


def test_in_a_workbook_text_stays_text(tmp_path):
    labels = ["=1+1", "@a", "{=A1}", "http://a.b", "<r><t>x</t></r>", "#N/A"]
    text = pd.DataFrame({"=c": labels, "id": ["007", *"12345"], "x": ["1.5", "", *"1234"], "de": "1.234"})
    for _ in range(2):  # the second replaces the first
        with TableWriter(path := tmp_path / "out.xlsx") as writer:
            writer.write(text, pd.DataFrame({"mean": [0.25, np.nan, 1, 2, 3, 4]}))
    book = openpyxl.load_workbook(path)
    first, *others = ([cell.value for cell in column] for column in book.active.columns)
    assert first == ["=c", *labels] and {cell.data_type for cell in book.active["A"]} == {"s"}
    assert [cells[1:3] for cells in others] == [["007", "1"], [1.5, None], ["1.234", "1.234"], [0.25, None]]
    book.properties.lastModifiedBy = "A user"
    book.save(path)
    with pytest.raises(FileExistsError), TableWriter(path):
        pass


def test_a_cell_too_long_for_a_workbook_is_not_cut(tmp_path):
    with pytest.raises(TableError, match="32,767"), TableWriter(tmp_path / "out.xlsx") as writer:
        writer.write(pd.DataFrame({"c": ["a" * 40_000]}), pd.DataFrame({"y": [1.0]}))
    assert not list(tmp_path.iterdir())


def test_skewed_predictions_replace_their_like_but_not_a_summary(tmp_path):
    def write(name):
        with TableWriter(tmp_path / "out.csv") as writer:
            writer.write(pd.DataFrame({name: ["1"]}), added)

    added = pd.DataFrame({"mean": [2.0], "std": 1 / 3, "lower": 1.7, "upper": 2.9})
    write("x")
    write("x")
    with pytest.raises(FileExistsError):
        write("group")
    added.assign(x=1).round(2)[["x", *added]].to_csv(tmp_path / "out.csv", index=False)
    with pytest.raises(FileExistsError):
        write("x")


def test_a_failure_leaves_the_old_output(tmp_path):
    (out := tmp_path / "out.csv").write_text(old := "x,mean,std,lower,upper")
    with pytest.raises(KeyError), TableWriter(out) as writer:
        writer.write(pd.DataFrame({"x": ["1"]}), pd.DataFrame({"y": [1.0]}))
        raise KeyError
    assert [file.read_text() for file in tmp_path.iterdir()] == [old]


scraps = st.lists(st.sampled_from(SCRAPS), max_size=30).map(lambda parts: "".join(parts).encode())
signs = st.sampled_from([b"", b"", b"", b"", b"\xff\xfe", b"\x1f\x8b", b"PAR1\x15", b"x,y\n"])


@settings(quick, max_examples=60)
@given(signs, scraps | st.binary(max_size=40), st.sampled_from([None, True, False]))
def test_any_bytes_give_a_table_or_a_table_error(read, sign, content, header):
    with suppress(TableError):
        table = read(sign + content, header=header)
        assert table.text().shape == (len(table), len(table.names))
        for kind in (None, "number", "date", "time", "category"):
            with suppress(TableError):
                assert len(table.column(table.names[-1], kind).values) == len(table)


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape", "target", "first", "warning"),
    [
        ("co2_mm_mlo.txt", (664, 7), "4", 315.71, "--na=-99.99"),
        ("AirQualityUCI.csv", (9357, 15), "c6h6(gt)", 11.9, "--na=-200"),
        ("GLB.Ts+dSST.csv", (143, 19), "J-D", -0.16, ""),
        ("SN_m_tot_V2.0.csv", (3245, 7), "4", 96.7, ""),
        ("ENB2012_data.xlsx", (768, 10), "Y1", 15.55, ""),
    ],
)
def test_published_files(name, shape, target, first, warning):
    table = read_table(SHARED / "data" / "raw" / name, Reading())
    parsed = table.column(target)
    assert (table.text().shape, parsed.values[0]) == (shape, first)
    assert [text.split()[-1] for text in parsed.warnings] == warning.split()


@pytest.mark.parametrize("name", ["out.xls", "out.csv.xz", "out.xlsx.gz", "out.covary", "m.tif", "m.geojson"])
def test_csv_is_not_written_under_another_format_s_name(tmp_path, name):
    with pytest.raises(TableError, match="the formats are"):
        TableWriter(tmp_path / name)


def test_a_full_disk_is_not_blamed_on_the_table(read, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(File, "blocks", full)
    with pytest.raises(OSError, match="No space"):
        read(gzip.compress(pd.DataFrame({"x": [1]}).to_parquet()))


@pytest.mark.parametrize("zone, hour", [("+02:00", 10), ("-0330", 15), ("Z", 12), ("+00:00", 12), ("", 12)])
def test_a_clock_that_is_moved_to_utc_draws_a_warning(read, zone, hour):
    column = read(f"when,y\n2024-03-01T12:00:00{zone},1\n2024-03-02T12:00:00{zone},2\n").column("when")
    assert column.values.dt.hour.tolist() == [hour, hour] and len(column.warnings) == (hour != 12)
