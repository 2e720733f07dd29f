import bz2
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from numpy.testing import assert_allclose

import jclogit
from jclogit.cli import main
from tests.oracles import ROOT, R, reference

FORMULA = "y ~ x * group + factor(z) + strata(set)"
COMMAND = [sys.executable, "-m", "jclogit", "fit"]
data = reference("one_to_m")
CSV = data.to_csv(index=False, lineterminator="\n")
HEADER, *LINES = CSV.splitlines()


@pytest.fixture
def run(tmp_path, capsys):
    def run(content, *arguments, formula=FORMULA, name="data.csv"):
        path = tmp_path / name
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return main(
            ["fit", str(path), formula, "--no-cache", *map(str, arguments)]
        ), *capsys.readouterr()

    return run


def estimates(text):
    return pd.read_csv(io.StringIO(text)).estimate


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (CSV, []),
        (CSV.replace(",", ";"), []),
        (CSV.replace(",", "\t"), []),
        (CSV.replace(",", ", "), []),
        ("\ufeff" + CSV.replace("\n", "\r\n"), []),
        (CSV.replace("\n", ",\n"), []),
        (f"Study of x, by set\n\n{CSV}", []),
        (f"sep=;\n{CSV.replace(',', ';')}", []),
        ("\n".join([HEADER, "", *LINES[:9], ",,,,,,,,", "  ", *LINES[9:], "", ""]), []),
        (data.to_csv(quoting=1), []),
        (data.to_csv(quoting=2, index=False).replace(",", ", "), []),
        (data.rename(columns={"age": "age,\nin years"}).to_csv(), []),
        (data.assign(note='first, "second"\nthird', last="").to_csv(), []),
        (CSV.replace("\n", "\r") + "\x1a", []),
        (data.assign(note="first\r\nsecond", last="").to_csv(lineterminator="\r\n"), []),
        (CSV.replace("-", "−").replace(",b,", ",b\0,", 9), []),
        (f"y by x group z set\n{data.to_csv(sep=' ', index=False)}", []),
        (CSV.encode("utf-16"), []),
        (CSV.encode("utf-16-le"), ["--encoding", "utf-16-le"]),
        (data.to_string(), []),
        (data.assign(note="two  spaces").to_csv(sep=" ", index=False).replace("\n", "  \n "), []),
        (data.assign(w="").to_csv(sep=" ", quoting=2, index_label=False), []),
        (data.to_csv(sep=";", decimal=","), ["--decimal", ","]),
        (data.replace({"group": {"b": "bé"}}).to_csv().encode("cp1252"), ["--encoding", "cp1252"]),
        (data.replace({"group": {"a": "None"}}).to_csv(), []),
        (data.assign(set=[f"1.{s}" for s in data.set], y=data.y == 1).to_csv(), []),
    ],
    ids=range(26),
)
def test_files_as_people_save_them(run, content, options):
    status, out, err = run(content, "--format", "csv", *options)
    assert (status, err) == (0, "")
    assert_allclose(estimates(out), R["fits"]["one_to_m"][FORMULA]["params"], rtol=1e-7)


@pytest.mark.parametrize("marker", ["NA", "", "."])
def test_missing_cells(run, marker):
    holed = data.assign(x=data.x.where(data.index != 3), group=data.group.where(data.index != 8))
    status, out, err = run(holed.to_csv(na_rep=marker), "--format", "csv")
    assert status == 0 and err.startswith("jclogit: warning: Missing values: 2 rows")
    assert_allclose(estimates(out), jclogit.clogit(FORMULA, data.drop([3, 8])).params)


@pytest.mark.parametrize(("name", "write"), [("d.parquet", "to_parquet"), ("d.dta", "to_stata")])
def test_other_formats_and_options(run, tmp_path, name, write):
    getattr(data, write)(tmp_path / name)
    arguments = "--cluster", "site", "--cov-type", "CR1", "-o", tmp_path / "out.json"
    assert run(None, *arguments, formula="y ~ x + z + strata(set)", name=name) == (0, "", "")
    found = json.loads((tmp_path / "out.json").read_text())
    expected = np.sqrt(16 / 15) * np.array(R["one_case"]["clustered"]["bse"])
    assert_allclose([row["std_error"] for row in found["coefficients"]], expected, rtol=1e-7)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "There is no file"),
        ("", "is empty"),
        (HEADER + "\n", "no rows"),
        (data.to_csv(sep=";", decimal=","), "decimal comma"),
        (data.astype({"x": object}).replace({"x": {data.x[5]: "<0.1"}}).to_csv(), "text '<0.1'"),
        (CSV + "1,2,3\n", "3 cells in row 362 (1,2,3), and 9 were expected"),
        (CSV.replace("group", "Group"), "Did you mean 'Group'"),
        (CSV.replace("age", "x"), "several columns named x"),
        (CSV.encode("utf-16-le"), "--encoding"),
        (CSV.replace(",b,", ",é,").encode("cp1252"), "--encoding"),
        (CSV.encode() * 30 + LINES[0].replace(",", "é,", 1).encode("cp1252"), "--encoding"),
        (data.assign(y=data.y + 1).to_csv(), "must be binary"),
    ],
    ids=range(12),
)
def test_a_mistake_gives_one_line_and_leaves_the_output_whole(run, tmp_path, content, message):
    (tmp_path / "out.csv").write_text("earlier")
    status, out, err = run(content, "-o", tmp_path / "out.csv")
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err
    assert (tmp_path / "out.csv").read_text() == "earlier"


def test_the_data_are_never_overwritten(run, tmp_path):
    assert run(CSV, "-o", tmp_path / "data.csv")[0] == 2
    assert (tmp_path / "data.csv").read_text() == CSV


def test_names_stay_text_and_infinities_stay_valid_json(run):
    content = data.assign(**{"=1+1": data.y * (data.set < 4)}).to_csv()
    formula = "y ~ `=1+1` + strata(set)"
    assert (
        run(content, "--format", "csv", formula=formula)[1].splitlines()[1].startswith("'=1+1,inf")
    )
    found = json.loads(
        run(content, "--format", "json", formula=formula)[1], parse_constant=pytest.fail
    )
    assert found["coefficients"][0]["estimate"] == "Infinity" and found["separated"] == ["=1+1"]


def test_no_convergence_is_a_failing_exit(run):
    status, out, err = run(CSV, "--max-iter", "1")
    assert status == 3 and "NO" in out and "did not converge" in err


@pytest.mark.skipif(os.name != "posix", reason="needs file modes")
@pytest.mark.parametrize(
    ("variable", "is_shared"),
    [("XDG_CACHE_HOME", False), ("XDG_CACHE_HOME", True), ("JAX_COMPILATION_CACHE_DIR", True)],
)
def test_compiled_code_is_kept_only_in_a_private_directory(tmp_path, variable, is_shared):
    cache = tmp_path / "jclogit"
    if is_shared:
        cache.mkdir()
        cache.chmod(0o777)
    environment = {k: x for k, x in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    environment[variable] = str(tmp_path if variable == "XDG_CACHE_HOME" else cache)
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [*COMMAND, "tests/reference/pairs.csv", FORMULA, "--progress"]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert process.stdout.startswith("Conditional logistic") and "%|" in process.stderr
    assert ("is not cached" in process.stderr) == (variable == "JAX_COMPILATION_CACHE_DIR")
    assert any(cache.glob("*-cache")) != is_shared
    assert is_shared or cache.stat().st_mode & 0o777 == 0o700


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
def test_an_interrupt_during_imports_exits_with_130():
    program = """
import os, runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks
def interrupt(event, arguments):
    if event == "import" and arguments[0] == "numpy":
        os.kill(os.getpid(), signal.SIGINT)
sys.addaudithook(interrupt)
runpy.run_module("jclogit", run_name="__main__")
"""
    command = [sys.executable, "-c", program, "fit", "tests/reference/pairs.csv", FORMULA]
    process = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (process.returncode, process.stdout, process.stderr) == (130, "", "")


def test_a_cell_of_spaces_leaves_whole_numbers_numeric(run):
    content = data.assign(w=data.w.astype(object).where(data.index != 3, "  ")).to_csv()
    out = run(content, "--format", "csv", formula="y ~ w + strata(set)")[1]
    assert_allclose(estimates(out), jclogit.clogit("y ~ w + strata(set)", data.drop(3)).params)


def pairs(cases, controls, delimiter=",", sets="1234"):
    """Three pairs with these values, and one the other way round: an odds ratio of 3."""
    values = [(cases, controls)] * 3 + [(controls, cases)]
    rows = [(s, y, x) for s, own in zip(sets, values) for y, x in zip("10", own)]
    return "".join(delimiter.join(row) + "\n" for row in [("set", "case", "x"), *rows])


@pytest.mark.parametrize(
    ("content", "term", "options", "change"),
    [
        (pairs("250.10", "250.1"), "C(x)", [], 1),
        (pairs("10", "9.50"), "factor(x)", [], 1),
        (pairs("007", "7"), "I(x == '007')", [], 1),
        (pairs("1", "0", sets=["1.1", "1.2", "1.3", "1.10"]), "x + strata(factor(set))", [], 1),
        (pairs("NA", "EU"), "x", ["--missing", ""], 1),
        (pairs("1.200", "900", ";"), "x", ["--decimal", ",", "--thousands", "."], 300),
        (pairs("1.200", "900", ";"), "x", ["--decimal", "."], -898.8),
        (pairs('"1,200.5"', "900.5"), "x", ["--thousands", ","], 300),
        (pairs("1\u202f200,5", "900,5", ";"), "x", ["--decimal", ",", "--thousands", " "], 300),
        (pairs("1,5", "0,5", ";") + "4;0;  \n", "x", ["--decimal", ","], 1),
        (pairs("1", "0") + "4,0,.a\n", "x", [], 1),
        (pairs("1", "0", "   "), "x", [], 1),
        (pairs("1", "0", sets=["1.1", "2", "3", "1.10"]), "x + strata(set.astype(str))", [], 1),
        (pairs("1", "0", ";") + "4;0;-0,50\n", "x", ["--decimal", ",", "--missing=-0.5"], 1),
        (pairs("1", "0") + '4,0,"9,999"\n', "x", ["--thousands", ",", "--missing=9999"], 1),
        (pairs("b", "a") + "4,0,NA\n4,0,-9\n", "x", ["--missing=-9", "--missing", "NA"], 1),
        (pairs("NA", "EU") + "4,0,-9\n", "x", ["--missing=-9", "--missing", ""], 1),
        (pairs("1", "0") + "5,1,0\n5,0,1\n", "x", ["--subset", "set < 5"], 1),
    ],
    ids=range(18),
)
def test_codes_and_numbers_as_typed(run, content, term, options, change):
    formula = f"case ~ {term}" + " + strata(set)" * ("strata" not in term)
    out = run(content, "--format", "csv", *options, formula=formula)[1]
    assert_allclose(estimates(out), np.log(3) / change)


@pytest.mark.parametrize(
    ("content", "name", "options", "message"),
    [
        (pairs("1.200", "900", ";"), "d.csv", ["--decimal", ","], '--thousands "."'),
        (pairs("1.200", "900", ";"), "d.csv", [], '--thousands "."'),
        (pairs('"1,200"', "900"), "d.csv", [], '--thousands ","'),
        (pairs("1.5", "0,5", ";"), "d.csv", ["--decimal", ","], "--decimal is a comma"),
        (pairs("1", "0", " ") + "5 1\n", "d.txt", [], "Write NA"),
        (b"\x1f\x8b\x08\0\0\xff", "d.rds", [], "cannot be read as a .rds file"),
        ('[{"set": 1, "case": 0, "x": 2}]', "d.json", [], "is a .json file"),
        (b"PK\x03\x04\0\0\xff", "d.csv", [], "an Excel workbook"),
        (pairs("NA", "EU"), "d.csv", ["--missing=-9"], "add --missing 'NA'"),
        (CSV, "d.xlsx", [], "not what its name says"),
        (CSV, "d.sas7bdat", [], "as a .sas7bdat file"),
        (CSV, "d.csv", ["--sheet", "a"], "only to a workbook"),
    ],
    ids=range(12),
)
def test_what_cannot_be_read_is_named(run, content, name, options, message):
    status, _, err = run(content, *options, formula="case ~ x + strata(set)", name=name)
    assert status == 2 and message in err


def test_a_workbook_with_several_sheets(run, tmp_path):
    with pd.ExcelWriter(tmp_path / "d.xlsx") as book:
        data[:50].to_excel(book, sheet_name="pilot")
        data.to_excel(book, sheet_name="main")
    assert "pilot, main. Choose one with --sheet" in run(None, name="d.xlsx")[2]
    out = run(None, "--sheet", "main", "--format", "csv", name="d.xlsx")[1]
    assert_allclose(estimates(out), R["fits"]["one_to_m"][FORMULA]["params"], rtol=1e-7)


def test_stata_dates_are_numbers(run, tmp_path):
    frame = data.assign(day=pd.Timestamp("1960-01-01") + pd.to_timedelta(data.w, "D"))
    frame.to_stata(tmp_path / "d.dta", convert_dates={"day": "td"})
    out = run(None, "--format", "csv", formula="y ~ I(day > 4) + strata(set)", name="d.dta")[1]
    assert_allclose(estimates(out), jclogit.fit(data.w > 4, data.y, data.set).params)


def test_no_home_directory(monkeypatch, capsys):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr("pathlib.Path.home", homeless)
    assert main(["fit", str(ROOT / "tests/reference/pairs.csv"), FORMULA]) == 0


def replace_lines(frame, replacements):
    lines = frame.to_csv(index=False, lineterminator="\n").splitlines()
    return "\n".join(replacements.get(k, "{}").format(line) for k, line in enumerate(lines))


NOTED = data[["set", "y", "x", "group", "z"]].assign(note="")


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({50: '{}"5 ft'}, "unclosed quote in row 51"),
        ({50: '{}"5 ft', 60: '{}"6 ft'}, "quote in row 51 that encloses the next 10 lines"),
        ({50: '{}"', 51: '{}"'}, "quote in row 51"),
        ({50: '{}"5 ft', 55: "{}\n", 60: '{}"6 ft'}, "quote in row 51"),
        ({50: '{}"5 ft\n,\n\n', 51: '{}"6 ft'}, "quote in row 51"),
        ({50: "{}a,b"}, "7 cells in row 51"),
        ({20: "{}\n,,", 50: '9,1,"0.5,a,1,'}, "unclosed quote in row 52"),
        ({20: "{}\n,,", 360: '{}"5 ft'}, "unclosed quote in row 362"),
        ({5: "{}a,b"}, "7 cells in row 6"),
        ({50: "9,1,0.5,a,1"}, "5 cells in row 51"),
        ({0: "{}\n,-,mg,,,"}, "the text '-' in row 2 (, -, mg"),
        ({90: "{}\nset,y,x,group,z,note"}, "the text 'y' in row 92"),
        ({360: f"{{}}\nTotal,{data.y.sum()},,,,"}, "totals or means in row 362 (Total"),
        ({360: f"{{}}\n,,{data.x.mean():.7f},,,"}, "totals or means in row 362"),
        ({0: f"{{}}\nAll,{data.y.sum()},,,,"}, "totals or means in row 2"),
        ({50: "1.23457E+11,0,0.5,a,1,"}, "a spreadsheet has rounded"),
    ],
    ids=range(16),
)
def test_a_malformed_row_is_named(run, replacements, message):
    status, _, error = run(replace_lines(NOTED, replacements))
    assert status == 2 and message in error


def test_an_overlong_row_is_refused_anywhere_in_a_large_file(run):
    lines = ["set,case,x"] + ["1,0,1"] * 2**19
    for index in (2**18, 2**18 + 1):
        content = "\n".join([*lines[:index], "1,0,1,5", *lines[index:]])
        assert f"{index + 1}" in run(content, formula="case ~ x + strata(set)")[2].replace(",", "")


def fit_pairs(run, name, *options, term="x"):
    formula = f"case ~ {term} + strata(set)"
    status, output, error = run(None, "--format", "csv", *options, formula=formula, name=name)
    assert status == 0, error
    return estimates(output)


def zip_as_macos(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("d.csv", content)
        archive.writestr("__MACOSX/._d.csv", "metadata")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zip", zip_as_macos),
        ("zst", lambda content: pa.compress(content, "zstd", asbytes=True)),
    ],
)
def test_compressed_text_is_read(run, tmp_path, suffix, compress):
    (tmp_path / f"d.csv.{suffix}").write_bytes(compress(pairs("1", "0").encode()))
    assert_allclose(fit_pairs(run, f"d.csv.{suffix}"), np.log(3))


@pytest.mark.parametrize("margins", [["region"], ["dose"], ["region", "dose"]])
def test_margins_of_a_table_are_refused(run, margins):
    table = pd.DataFrame({"region": list("aabb"), "dose": ["Subtotal", "none"] * 2})
    table = table.assign(cases=[10, 20, 5, 9], controls=[100, 400, 80, 200])
    formula = "cbind(cases, controls) ~ dose + strata(region)"
    assert run(table.to_csv(index=False), formula=formula)[0] == 0  # a level, and not a sum
    table = table.replace("Subtotal", "some")
    for name in margins:
        totals = table.assign(**{name: "Total"}).groupby(["region", "dose"], as_index=False).sum()
        table = pd.concat([table, totals])
    assert "totals or means in row 6" in run(table.to_csv(index=False), formula=formula)[2]


@pytest.mark.parametrize("by", ["by=site", "site"])
def test_the_series_of_a_lag_keep_their_codes(run, tmp_path, by):
    frame = pd.read_csv(io.StringIO(pairs("1", "0")))
    frame = frame.assign(site=np.repeat(["1.1", "1.10", "2", "3"], 2), day=[1, 2] * 4)
    frame.to_csv(tmp_path / "d.csv")
    assert_allclose(fit_pairs(run, "d.csv", term=f"lag(x, 0, day, {by})"), np.log(3))


def build_workbook():
    """Return six pairs with an exposed case and two with an exposed control, under a title."""
    workbook = openpyxl.Workbook()
    workbook.active.append(["Pairs"])
    workbook.active.append(["set", "case", "x", "dose\n(mg)", "arm"])
    for index in range(8):
        for case in (1, 0):
            x = int(case == (index < 6))
            workbook.active.append([index, case, x, x / 2, "ab"[x]])
    return workbook


def test_merged_cells_are_filled(run, tmp_path):
    workbook = build_workbook()
    for cells in ("A1:E1", *(f"A{row}:A{row + 1}" for row in range(3, 19, 2))):
        workbook.active.merge_cells(cells)
    workbook.save(tmp_path / "d.xlsx")
    assert_allclose(fit_pairs(run, "d.xlsx", term="`dose (mg)`"), 2 * np.log(3))


def test_a_header_merged_over_two_rows_is_found(run, tmp_path):
    workbook = build_workbook()
    for column in "ABC":
        workbook.active[f"{column}1"] = workbook.active[f"{column}2"].value
        workbook.active.merge_cells(f"{column}1:{column}2")
    workbook.save(tmp_path / "d.xlsx")
    assert_allclose(fit_pairs(run, "d.xlsx"), np.log(3))


@pytest.mark.parametrize("options", [[], ["--missing=-99"]])
def test_error_cells_are_missing(run, tmp_path, options):
    workbook = build_workbook()
    for error in ("#REF!", "#N/A"):
        workbook.active.append([0, 0, error, 1, error])
    workbook.save(tmp_path / "d.xlsx")
    for term in ("x", "arm"):
        assert_allclose(fit_pairs(run, "d.xlsx", *options, term=term), np.log(3))


def test_the_only_sheet_with_the_columns_is_chosen(run, tmp_path):
    workbook = build_workbook()
    workbook.create_sheet("codebook", 0).append(["set", "the number of the pair"])
    workbook.create_sheet("empty")
    workbook.save(tmp_path / "d.xlsx")
    assert_allclose(fit_pairs(run, "d.xlsx"), np.log(3))
    assert "codebook, Sheet, empty, but not other" in run(None, "--sheet=other", name="d.xlsx")[2]


def test_identifiers_beyond_excels_precision_are_refused(run, tmp_path):
    data.assign(set=data.set + 10**17).to_excel(tmp_path / "d.xlsx")
    assert "a spreadsheet has rounded" in run(None, name="d.xlsx")[2]
    data.assign(set=(data.set + 10**17).astype(str)).to_excel(tmp_path / "d.xlsx")
    output = run(None, "--format", "csv", name="d.xlsx")[1]
    assert_allclose(estimates(output), R["fits"]["one_to_m"][FORMULA]["params"], rtol=1e-7)


@pytest.mark.parametrize(
    "term",
    [
        *("x", "count", "flag", "level", "rank", "word", "gap", "centred", "labelled"),
        *("I(both[:, 0])", "I(day.dt.day)", "I(iday.dt.day)", "I(time.dt.day == 29)"),
    ],
)
def test_every_r_column_type_is_read(run, term):
    assert_allclose(fit_pairs(run, ROOT / "tests/reference/pairs.rds", term=term), np.log(3))


def test_a_data_frame_is_chosen_from_an_r_workspace(run):
    path = ROOT / "tests/reference/pairs.RData"
    error = run(None, formula="case ~ x + strata(set)", name=path)[2]
    assert "data frames pairs, pilot. Choose one with --sheet" in error
    assert_allclose(fit_pairs(run, path, "--sheet", "pairs"), np.log(3))
    assert_allclose(fit_pairs(run, path, term="level"), np.log(3))


def test_spss_dates_are_dates_and_times_are_seconds(run, tmp_path):
    frame = pd.read_csv(io.StringIO(pairs("1", "0")))
    dates = pd.date_range("2020-02-25", periods=9)
    frame = pd.concat([frame, frame[:1].assign(set=9)]).assign(date=dates.date)
    frame = frame.assign(later=np.roll(frame.x, 1), seconds=frame.x * 90_000.0)
    pyreadstat.write_sav(frame, tmp_path / "d.sav", variable_format={"seconds": "TIME11"})
    assert_allclose(fit_pairs(run, "d.sav", term="lag(later, -1, date)"), np.log(3))
    assert_allclose(fit_pairs(run, "d.sav", term="seconds"), np.log(3) / 90_000)


def test_spss_text_takes_an_encoding(run, tmp_path):
    pyreadstat.write_sav(pd.read_csv(io.StringIO(pairs("QQQ", "AAA"))), path := tmp_path / "d.sav")
    path.write_bytes(path.read_bytes().replace(b"QQQ", b"\xe9t\xe9"))
    assert "Pass the --encoding" in run(None, name="d.sav")[2]
    assert "Pass the --encoding" in run(None, "--encoding", "unknown", name="d.sav")[2]
    assert_allclose(fit_pairs(run, "d.sav", "--encoding", "latin1"), np.log(3))


@pytest.mark.parametrize("name", ["d.dta", "d.sav", "d.xlsx", "d.parquet", "d.rds", "d.csv.gz"])
@pytest.mark.parametrize("fraction", [0.01, 0.5])
def test_a_truncated_file_is_named(run, tmp_path, name, fraction):
    writers = {
        "d.dta": lambda path: data.to_stata(path, version=118),
        "d.sav": lambda path: pyreadstat.write_sav(data, path),
        "d.xlsx": data.to_excel,
        "d.parquet": data.to_parquet,
        "d.rds": lambda path: path.write_bytes((ROOT / "tests/reference/pairs.rds").read_bytes()),
        "d.csv.gz": lambda path: path.write_bytes(gzip.compress(CSV.encode())),
    }
    writers[name](tmp_path / name)
    content = (tmp_path / name).read_bytes()
    status, output, error = run(content[: int(fraction * len(content))], name=name)
    assert (status, output, error.count("\n")) == (2, "", 1) and name in error


def test_output_has_the_format_of_its_suffix(run, tmp_path):
    content = data.rename(columns={"x": "=1+1", "z": "#N/A"}).to_csv()
    formula = "y ~ `=1+1` + `#N/A` + strata(set)"
    expected = jclogit.clogit("y ~ x + z + strata(set)", data).params
    for name in ("out.xlsx", "out.tsv"):
        arguments = ["-o", tmp_path / name, "--cov-type", "robust", "--missing", "NA"]
        assert run(content, *arguments, formula=formula) == (0, "", "")
    workbook = openpyxl.load_workbook(tmp_path / "out.xlsx")
    terms, values, *_ = workbook["coefficients"].iter_cols(min_row=2)
    assert [(cell.value, cell.data_type) for cell in terms] == [("=1+1", "s"), ("#N/A", "s")]
    assert_allclose([cell.value for cell in values], expected)
    assert {cell.data_type for cell in workbook["summary"]["A"] if cell.value} == {"s"}
    table = pd.read_csv(tmp_path / "out.tsv", sep="\t")
    assert_allclose(table.estimate, expected)
    assert "t" in table and "z" not in table


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("out.docx", []),
        ("out.html", []),
        ("out.xlsx", ["--format=csv"]),
        ("out.xls", ["--format=csv"]),
    ],
)
def test_an_output_in_another_format_is_refused(run, tmp_path, name, options):
    (tmp_path / name).write_text("earlier")
    status, _, error = run(CSV, "-o", tmp_path / name, *options)
    assert status == 2 and "--output" in error
    assert (tmp_path / name).read_text() == "earlier"


def test_a_missing_library_names_the_extra(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    status, _, error = run(CSV, name="d.sav")
    assert status == 2 and "pyreadstat" in error and "'files' extra" in error
