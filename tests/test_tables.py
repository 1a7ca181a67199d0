import polars as pl
import pytest
import xlsxwriter

from caba import InputError
from caba._files.tables import LINE, scan_table


def scan(tmp_path, content, name="table.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return scan_table(path)


def contents(table):
    ids = pl.col(table.find("id")).str.strip_chars()
    return table.rows.select(ids, table.number(table.find("x")), LINE).collect().rows()


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ("id,x\n007,0.5\nb,-2\n", (2, 3)),
        ("id,x\n007,0.5\nb,-2", (2, 3)),
        ("\ufeffID , X\r\n007, 0.5\r\nb ,-2\r\n", (2, 3)),
        ("id,x\r007,0.5\rb,-2\r", (2, 3)),
        ("id;x\n007;0,5\nb;-2\n", (2, 3)),
        ('id,x\n007,"0,5"\nb,-2\n', (2, 3)),
        ("id\tx\n007\t0.5\nb\t-2\n", (2, 3)),
        ("id|x\n007|0.5\nb|-2\n", (2, 3)),
        ('"id","x"\n"007","0.5"\n"b","-2"\n', (2, 3)),
        ("\nid,x\n\n007,0.5\n,\n  \n,,,,\nb,-2\n\n\n", (4, 8)),
        ("Results of March\n\nid,x\n007,0.5\nb,-2\n", (4, 5)),
        ("Results,,\nDate,today,\nid,x,y\n007,0.5,1\nb,-2,1\n", (4, 5)),
        ("sep=;\nid;x\n007;0.5\nb;-2\n", (3, 4)),
        ("id,x,,\n007,0.5,,\nb,-2,,\n", (2, 3)),
        (",id,x\n,007,0.5\n,b,-2\n", (2, 3)),
        ('id,note,x\n007,"two\nlines",0.5\nb,"a ""b"", c",-2\n', (2, 4)),
        ('id,note,x\n007,5" wide,0.5\nb,7" wide,-2\n', (2, 3)),
    ],
)
def test_text_as_people_save_it(tmp_path, text, lines):
    assert contents(scan(tmp_path, text)) == [("007", 0.5, lines[0]), ("b", -2.0, lines[1])]


def test_marks_are_recorded_even_when_the_first_decimal_comes_late(tmp_path):
    table = scan(tmp_path, "id;x\n" + "a;1\n" * 500 + "b;0,25\nc;1,250\nd;1.250\n")
    assert (table.separator, table.decimal) == (";", ",")
    assert [x for _, x, _ in contents(table)[-3:]] == [0.25, 1.25, None]


def test_a_comma_that_may_group_thousands_is_not_a_number(tmp_path):
    assert contents(scan(tmp_path, "id\tx\na\t1,250\n")) == [("a", None, 2)]


@pytest.mark.parametrize("mark", ["", "\ufeff"])
def test_numbers_with_no_header(tmp_path, mark):
    table = scan(tmp_path, mark + "1.5,2e-3,3\n4,5,6\n")
    assert (table.headed, table.columns) == (False, ["0", "1", "2"])
    assert table.rows.select(table.number("0")).collect().rows() == [(1.5,), (4.0,)]


def test_counting_header_of_pandas_is_not_data(tmp_path):
    table = scan(tmp_path, ",0,1,2\n0,4,5,6\n")
    assert (table.headed, table.columns) == (True, ["(column 1)", "0", "1", "2"])


def test_json_lines_and_parquet(tmp_path):
    text = '\ufeff{"id": "007", "x": 0.5}\r\n\r\n{"x": -2, "id": "b\u2028c"}\r\n'
    assert contents(scan(tmp_path, text, "t.jsonl")) == [("007", 0.5, 1), ("b\u2028c", -2.0, 3)]
    pl.DataFrame({" id": ["007", None, "b"], "X": [True, None, False]}).write_parquet(
        tmp_path / "[t].parquet"
    )
    assert contents(scan_table(tmp_path / "[t].parquet")) == [("007", 1.0, 1), ("b", 0.0, 3)]


def test_workbook(tmp_path):
    path = tmp_path / "t.xlsx"
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Notes").write(0, 0, "Exported on Monday")
        sheet = book.add_worksheet("Data")
        for row, cells in {1: ["Title"], 3: ["id", "x"], 4: ["007", 0.1234567890123], 6: ["b", -2]}.items():
            sheet.write_row(row, 1, cells)
    assert contents(scan_table(path)) == [("007", 0.1234567890123, 5), ("b", -2.0, 7)]
    with xlsxwriter.Workbook(path) as book:
        for name in ("March", "April"):
            book.add_worksheet(name).write_row(0, 0, ["id", "x"])
    with pytest.raises(InputError, match="several sheets hold tables: 'March', 'April'"):
        scan_table(path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", "", "no rows"),
        ("t.csv", "\n \n", "no rows"),
        ("t.csv", "id,x\n", "no rows"),
        ("t.csv", "id,x,y\na,1,2\nb,1\nc,1,2\n", "line 3: the table has 3 columns and this row has 2"),
        ("t.csv", "id,x\n" + "a,1\n" * 500 + "b,0,5\n", "line 502: .* this row has 3"),
        ("t.csv", "1,2\n1,2,3\n1,2,3\n", "line 2: .* this row has 3"),
        ("t.csv", "a,b\n1,2,3\n1,2,3\n", "line 2: .* this row has 3"),
        ("t.csv", 'id,x\n"a,1\nb,2\n', "line 2: a quotation is not closed"),
        ("t.csv", "id,x,X\na,1,2\n", "line 1: column names repeat: 'x', 'X'"),
        ("t.csv", "id,x\né,1\n".encode("cp1252"), "not UTF-8"),
        ("t.csv", ("id,x\n" + "a,1\n" * 9000 + "é,1\n").encode("cp1252"), "not UTF-8"),
        ("t.csv", "id,x\na,1\n".encode("utf-16"), "not UTF-8"),
        ("t.jsonl", '{"x": 1}\n{"x": \n', "line 2: Expecting value"),
        ("t.jsonl", '{"x": 1}\n{"x": NaN}\n', "line 2: NaN"),
        ("t.jsonl", '{"x": 1}\n[1]\n', "line 2: not an object"),
        ("t.jsonl", "{}\n", "no rows"),
        ("t.parquet", "id,x\n", "not a readable table"),
        ("t.xlsx", "id,x\n", "not a readable workbook"),
        ("t.doc", "id,x\n", "Save it as .csv"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as caught:
        scan(tmp_path, content, name)
    assert name in str(caught.value)


def test_missing_file(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        scan_table(tmp_path / "absent.csv")
