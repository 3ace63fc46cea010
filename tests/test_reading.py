import math

import pytest
import torch
from lab import counting, discounting, line, same, task, traced

import pyro_dad as dad

CLEAN = "now,delay,y\n12.5,30,1\n80,1825,\n0.25,7,0\n"
EXPECTED = dad.History(
    {"now": [12.5, 80, 0.25], "delay": [30.0, 1825, 7]}, {"y": [1, math.nan, 0]}, missed=[False, True, False]
)


@pytest.fixture
def read(tmp_path):
    def read(text, model=discounting, **settings):
        (tmp_path / "trials.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return dad.read_trials(tmp_path / "trials.csv", traced(model), **settings)

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ";").replace(".", ",").replace("1825", "1.825"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t").replace("\n", "\t\t\n"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", "   "),
        CLEAN.replace("1825,", "1825"),
        CLEAN.replace("1825,", "1825,NA"),
        CLEAN.replace("1825", '"1,825"'),
        CLEAN.replace("0.25", "2.5E-01"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace(",1\n", ",True\n").replace(",0\n", ",FALSE\n"),
        CLEAN.replace("now,delay,y", '" Now ",DELAY,Y'),
        "Study 2; now, with a delay\n\n" + CLEAN,
        'y,note,delay,now\n1,"a, b\nc",30,12.5\n,,1825,80\n0,x,7,0.25\n',
        "y,note,delay,now\n1,café,30,12.5\n,,1825,80\n0,x,7,0.25\n".encode("cp1252"),
    ],
)
def test_saved_variants_read_as_the_clean_file(read, text):
    assert same(read(text), EXPECTED)


def test_headers_labels_and_encodings_can_be_given(read):
    text = "A,D,R\n12.5,30,later\n80,1825,\n0.25,7,Now\n".encode("utf-16")
    settings = {"columns": {"now": "A", "delay": "D", "y": "R"}, "labels": {"y": {"now": 0, "later": 1}}}
    assert same(read(text, encoding="utf-16", **settings), EXPECTED)
    with pytest.raises(ValueError, match="encoding="):
        read(text, **settings)


def test_one_error_lists_every_bad_row_and_value(read):
    with pytest.raises(ValueError) as error:
        read("title\nnow,delay,y\n1,2,2\n1,2,1\n\nabc,2,maybe\n1,,0\n1,inf,0.5\n1,5,2,1\n")
    assert str(error.value).split("\n  ")[1:] == [
        "row 1 (line 3): y is '2', but must be 0 or 1",
        "row 3 (line 6): now is 'abc', but must be a finite number",
        "row 3 (line 6): y is 'maybe', but must be 0 or 1",
        "row 4 (line 7): delay is blank, but must be a finite number",
        "row 5 (line 8): delay is 'inf', but must be a finite number",
        "row 5 (line 8): y is '0.5', but must be 0 or 1",
        "row 6 (line 9): ['1'] lies past the last column. Is there a delimiter inside a value?",
    ]


def test_finite_designs_and_supports_that_follow_them_are_checked(read):
    assert read("size,count\n5,5\n", counting).designs["size"].dtype == torch.int64
    with pytest.raises(ValueError, match=r"row 1 .*count is '6'.*\n.*row 3 .*size is '20'.*up to 19"):
        read("size,count\n5,6\n5,5\n20,1\n", counting)


def test_sites_with_several_elements_and_several_responses(read):
    for headers, given in (("p[0][0],p[0][1]", "p"), ("a,b", ["a", "b"])):
        history = read(f"level,{headers},choice,time\n2,0.5,-1,1,0.3\n0,1,2,,\n", task, columns={"place": given})
        assert history.designs["place"].tolist() == [[[0.5, -1]], [[1, 2]]] and history.missed.tolist() == [False, True]
    with pytest.raises(ValueError, match="time is blank"):
        read("level,a,b,choice,time\n2,0.5,-1,1,\n", task, columns={"place": ["a", "b"]})


def test_a_number_that_could_be_thousands_is_not_guessed(read):
    with pytest.raises(ValueError, match=r"'1,250'.*decimal="):
        read("x\ty\n1,250\t1\n", line)
    assert read("x\ty\n1,250\t1\n", line, decimal=",").designs["x"].item() == 1.25
    assert read("x\ty\n1,250\t0,5\n", line).designs["x"].item() == 1.25
    assert read("x\ty\n1,250\t0.5\n", line).designs["x"].item() == 1250


def test_a_header_alone_is_an_empty_history(read):
    assert read("x,y\n", line).designs["x"].shape == (0,)


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        ("", {}, "no column"),
        ("now;wait;y\n1;2;1\n", {}, r"no column 'delay'.*\['now', 'wait', 'y'\]"),
        ("now,delay,y,y\n1,2,1,0\n", {}, "2 columns called 'y'"),
        ('now,delay,y,note\n1,2,1,"open\n1,2,1,\n', {}, "quotation"),
        (CLEAN, {"columns": {"A": "now"}}, "site names"),
        (CLEAN, {"columns": {"delay": "now"}}, "two sites"),
        (CLEAN, {"columns": {"now": ["a", "b"]}}, "needs a header"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(read, text, settings, message):
    with pytest.raises(ValueError, match=message):
        read(text, **settings)


def test_a_file_and_a_plain_model_give_a_history_that_starts_a_run(tmp_path):
    (tmp_path / "pilot.csv").write_text(CLEAN)
    run = dad.Run(dad.Policy(discounting, 4), history=dad.read_trials(tmp_path / "pilot.csv", discounting))
    run.record({"y": 1})
    assert run.done and run.history.designs["delay"][:3].tolist() == [30, 1825, 7]
