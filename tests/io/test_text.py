import numpy as np
import pytest

from ugg4d.io.table import read_table
from ugg4d.io.text import read_json
from ugg4d.runtime.errors import UserError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "1 2.5 -3\n4 5 6e0",
        "1 2.5 -3\r\n\r\n4 5 6\r\n\r\n",
        "1 2.5 -3\r4 5 6\r",
        "# café\n  1\t2.5   -3  # first\n// second\n4 5 6\n",
        "Poses, day 2\nx,y,z\n1,2.5,-3\n4, 5, 6,\n,,\n",
        '"1";"2.5";"-3"\n4;5;6\n',
        'a.jpg,1,2.5,-3,"near; then, far"\nb.jpg,4,5,6\n',
        "1\t2.5\t-3\tat the door\n4\t5\t6\t\n",
        "1 2.5 -3 ok\n4 5 6 lost it here\n",
        "#### #### ####\n#NOTE! by hand\n1 2.5 -3\n#7 8 9\n###\n#TODO? more\n4 5 6\n",
        "2024 poses\n1 2.5 -3\n4 5 6\n",
        "[[1. 2.5 -3.]\n [4. 5. 6.]]\n",
    ],
)
def test_table_variants_and_encodings_are_parsed(tmp_path, text, encoding):
    (tmp_path / "a.txt").write_bytes(text.encode(encoding))
    np.testing.assert_array_equal(read_table(tmp_path / "a.txt").get_values(), [[1, 2.5, -3], [4, 5, 6]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3\n\n4 5\n", "line 3 does not have 3 values"),
        ("1 2 3\n4 five 6\n", "line 2: 'five' is not a number"),
        ("1,5;2;3\n", "line 1: '1,5' is not a number: write decimals with a point"),
        ("l 2 3 4\n4 5 6 7\n", "line 1: 'l' is not a number"),
        ("x,y,z\n1,,3\n4,5,6\n", "line 2: '' is not a number"),
        ("1;(2);3\n", "line 1: '.2.' is not a number"),
        ("#N/A,2,3\n4,5,6\n", "line 1: '#N/A' is not a number"),
        ("1 2 3\n#REF! #REF! #REF!\n", "line 2: '#REF!' is not a number"),
        ("1 2 #DIV/0!\n4 5 #DIV/0!\n", "line 1: '#DIV/0!' is not a number"),
        ("#WERT!;2;3\n4;5;6\n", "line 1: '#WERT!' is not a number"),
        ("##### 2 3\n4 5 6\n", "line 1: '#####' is not a number"),
        ("Err:502,Err:502,3\n4,5,6\n", "line 1: 'Err:502' is not a number"),
        ("- n/a 3 4 5\n1 2 3 4 5\n", "line 1: '-' is not a number"),
        ("1,5 2,5 3,5\n", "'1,5' is not a number"),
        ("1 2 3\n4 5 6 7\n", "line 1 does not have 4 values"),
        ("# nothing\n", "contains no rows"),
        ("1 2 3\n\0\0\0", "not a text file"),
    ],
)
def test_invalid_table_error_names_the_line(tmp_path, text, message):
    (tmp_path / "a.txt").write_text(text)
    with pytest.raises(UserError, match=message):
        read_table(tmp_path / "a.txt").get_values()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_have_comments_and_trailing_commas(tmp_path, encoding):
    text = '// mine\r\n{"path": "a//b \\" #1, ]", /* two\r\nlines */ "x": [1, 2, ], # last\r\n}'
    (tmp_path / "a.json").write_bytes(text.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"path": 'a//b " #1, ]', "x": [1, 2]}


@pytest.mark.parametrize(
    ("text", "message"), [('/*\n*/ {\n"x": }', "line 3"), ("[" * 100_000, "as JSON")], ids=["typo", "deep"]
)
def test_invalid_json_is_rejected(tmp_path, text, message):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(UserError, match=message):
        read_json(tmp_path / "a.json")
