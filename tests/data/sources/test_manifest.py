import csv
import io
import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flight.data import load_images, partition
from flight.data.sources import table
from flight.data.sources.manifest import read_manifest
from flight.errors import SetupError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=80)
CLEAN = 'path,label,client,split\nété/a.png,"café, noir",007,train\nb.png,NA,7,train\nc.png,,7,test\n'
MEANT = [
    ("été/a.png", "café, noir", "007", "train"),
    ("b.png", "NA", "7", "train"),
    ("c.png", None, "7", "test"),
]
SEMICOLONS = CLEAN.replace(",", ";").replace('"café; noir"', "café, noir")


@pytest.fixture
def write(tree):
    root = tree("été/a.png", "b.png", "c.png")

    def write(content):
        (root / "list.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return root / "list.csv"

    return write


def meaning(path, *arguments):
    return [entry[:4] for entry in read_manifest(path, *arguments).entries]


FORMS = {
    "clean": CLEAN,
    **{
        name: CLEAN.encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
    },
    "ctrl-z": CLEAN + "\x1a",
    "ctrl-z in a row of its own": CLEAN + "\x1a\r\n",
    "opens like a bitmap": "BMI," + CLEAN.replace("\n", "\n21,").removesuffix("21,"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": SEMICOLONS,
    "tabs": SEMICOLONS.replace(";", "\t"),
    "sep line": "sep=;\r\n" + SEMICOLONS,
    "title": "Images\nFile,export of May\n,,,\n" + CLEAN,
    "padded header": CLEAN.replace("path,label,client,split", " File Name , LABEL,Client_ID ,Split,,"),
    "empty rows": CLEAN.replace("\nb", "\n\n ,,\nb") + ",,,\n\n",
    "backslashes": CLEAN.replace("été/", ".\\été\\"),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "guarded number": CLEAN.replace("007", '="007"'),
    "header again": CLEAN.replace("\nb", "\n\ufeffpath,label,client,split\nb"),
    "row again": CLEAN + "./b.png,NA,7,TRAIN\n",
}


@pytest.mark.parametrize("form", FORMS)
def test_a_saved_form_reads_like_the_clean_file(write, form):
    assert meaning(write(FORMS[form])) == MEANT


cell = st.text("ab07NA é,;\t|\"'$[]{}#", max_size=6).map(str.strip)


@seeded
@given(
    values=st.lists(
        st.tuples(cell, cell, cell.filter(bool), st.sampled_from(["train", "test"])), min_size=1, max_size=5
    ),
    order=st.permutations(range(5)),
    delimiter=st.sampled_from(",;\t"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    case=st.sampled_from([str.lower, str.upper, str.title]),
    title=st.lists(st.lists(cell, max_size=2), max_size=2),
)
def test_whatever_a_csv_writer_saves_comes_back(
    tmp_path_factory, values, order, delimiter, quoting, ending, encoding, case, title
):
    meant = [(f"{n}{name}.png", label or None, *rest) for n, (name, label, *rest) in enumerate(values)]
    rows = [list(map(case, ["path", "label", "client", "split", "note"])), *([*row, "x\ny"] for row in meant)]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter, quoting=quoting, lineterminator=ending)
    if ending == "\r":  # the writer quotes only its own line ending
        rows = [[*row[:4], "x"] for row in rows]
    writer.writerows([*title, *([row[column] for column in order] for row in rows), [""] * 5])
    path = tmp_path_factory.getbasetemp() / "written.csv"
    path.write_bytes(text.getvalue().encode(encoding))
    assert meaning(path) == meant


@seeded
@given(
    st.integers(0, len(CLEAN)),
    st.integers(0, 4),
    st.binary(max_size=4) | st.sampled_from([b'"', b",", b"\n"]),
)
def test_a_damaged_file_is_refused_or_keeps_its_other_rows(tmp_path_factory, place, length, noise):
    path = tmp_path_factory.getbasetemp() / "damaged.csv"
    path.write_bytes(CLEAN.encode()[:place] + noise + CLEAN.encode()[place + length :])
    try:
        outcome = {entry.file for entry in read_manifest(path).entries}
    except SetupError as error:
        outcome = str(error)
    assert "damaged.csv" in outcome or outcome & {file for file, *_ in MEANT}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("b.png,cat\nc.png,dog\n", "no header"),
        ("path,label\n", "lists no image"),
        ("file,image,label\nb.png,c.png,x\n", "row 1.*data.path_column"),
        ("path,label,label\nb.png,x,y\n", "row 1.*data.label_column"),
        ("path,label\nb.png,big, cat\n", "row 2: 3 cells"),
        ("path,label\n\n,cat\n", "row 3: the path is blank"),
        ('path,label\nb.png,"cat\nc.png,dog\n', "row 2.*quotation"),
        ('path,label\nb.png,"cat\nc.png,dog"\n', "row 2.*quotation"),
        ("path,split\nb.png,tran\nc.png,\n", "(?s)row 2: the split is tran.*row 3: the split is blank"),
        ("path,client\nb.png,x\nc.png,\n", "row 3: the client is blank"),
        ("path,label\nb.png,cat\n./b.png,dog\n", "row 3: b.png is also in row 2"),
        ("path,split\nb.png,train\nb.png,test\n", "row 3: b.png is also in row 2"),
        ("path,usage\nb.png,train\nc.png,test\n", "usage.*data.split_column"),
        ("path,part\nb.png,train\nc.png,test\nd.png,extra\n", "part.*data.split_column"),
        ("path,is_valid\nb.png,False\nc.png,True\n", "is_valid.*data.split_column"),
        (b"PK\x03\x04", "workbook"),
        (bytes(range(32)), "does not look like text.*data.encoding"),
        ("path\n" + "b.png\n" * 50 + "c\0.png\n", "row 52 is not text"),
    ],
)
def test_doubtful_files_are_refused_with_the_cause(write, content, message):
    with pytest.raises(SetupError, match=message):
        read_manifest(write(content))


def test_the_encoding_and_the_columns_can_be_named(write):
    path = write("снимок;class;вид\nb.png;x;кошка\n".encode("cp1251"))
    named = {"path": "Снимок", "label": "вид", "client": "class"}
    assert meaning(path, "cp1251", named) == [("b.png", "кошка", "x", "train")]
    assert meaning(path, "cp1251", {"path": "снимок", "label": "none"}) == [("b.png", None, None, "train")]
    with pytest.raises(SetupError, match="Did you mean class"):
        read_manifest(path, "cp1251", {**named, "label": "clas"})
    with pytest.raises(SetupError, match="unknown"):
        read_manifest(path, "cp9")


def test_pooling_the_folders_of_several_splits_is_reported(write):
    path = write("path\ndev/train/a.png\ndev/test/b.png\nc.png\n")
    assert "folders test, train are pooled" in read_manifest(path).report[-1]
    assert "pooled" not in read_manifest(path, None, {"split": "none"}).report[-1]
    assert "pooled" not in read_manifest(write("path\ndev/train/a.png\ndev/train/b.png\n")).report[-1]


@pytest.mark.parametrize("label", ["é", "Ü", "café", "Größe", "niño", "5€"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_encoding_of_a_short_file_is_found_and_reported(write, label, encoding):
    listing = read_manifest(write(f"path,label\nb.png,{label}\n".encode(encoding)))
    assert listing.entries[0].label == label
    assert listing.report[-1].startswith(f"The manifest is read as {encoding}. ")


@pytest.mark.parametrize(("label", "encoding"), [("кошка", "cp1251"), ("ねこ", "shift_jis"), ("苹果", "gbk")])
def test_other_scripts_need_no_setting(write, label, encoding):
    assert meaning(write(f"path,label\nb.png,{label}\n".encode(encoding)))[0][1] == label


def test_one_accent_at_the_end_of_a_long_file_counts(write):
    text = "path,label\n" + "".join(f"{n}.png,tea\n" for n in range(20_000)) + "b.png,café\n"
    assert meaning(write(text.encode("cp1252")))[-1][1] == "café"


def test_a_named_encoding_wins_and_only_a_guess_that_matters_is_reported(write):
    path = write("path,label\nb.png,café\n".encode("mac_roman"))
    assert "read as cp1252" in read_manifest(path).report[-1]
    named = read_manifest(path, "mac_roman")
    assert named.entries[0].label == "café"
    with pytest.raises(SetupError, match="row 2 is not utf-8 text"):
        read_manifest(path, "utf-8")
    assert "read as" not in "".join(named.report + read_manifest(write("path\nb.png\n")).report)


def test_the_guess_for_a_mixture_of_encodings_is_reported(write):
    path = write("path,label\nb.png,café\n".encode() + "c.png,café\n".encode("cp1252"))
    assert "If names look wrong, set data.encoding" in read_manifest(path).report[-1]
    with pytest.raises(SetupError, match="row 3 is not utf-8 text"):
        read_manifest(path, "utf-8")


def test_a_manifest_gives_what_its_folder_gives_in_any_row_order(tree, tmp_path, monkeypatch):
    files = [f"{site}/{label}/{n}.png" for site in ("007", "7") for label in ("NA", "null") for n in range(4)]
    root = tree(*files)
    lines = [f"{file},{file.split('/')[1]},{file.split('/')[0]}" for file in reversed(files)]
    (root / "list.csv").write_text("\n".join(["path,label,client", f"{root}/{lines[0]}", *lines[1:]]))
    monkeypatch.chdir(tmp_path)
    listed, found = load_images("manifest", root="images/list.csv"), load_images("folder", root=root)
    assert (listed.fingerprint, listed.train.fingerprint()) == (found.fingerprint, found.train.fingerprint())
    assert listed.classes == ["NA", "null"]
    assert partition(listed, "natural", clients=None, seed=0).names == ["007", "7"]


def test_labels_that_look_alike_stay_apart_with_a_warning(write):
    data = load_images("manifest", root=write("path,label\nb.png,1\nc.png,1.0\nété/a.png,10\n"))
    assert data.classes == ["1", "1.0", "10"]
    assert "Warning: these look alike, but are separate classes: 1, 1.0" in data.report


def test_missing_files_are_listed_by_row(write):
    path = write("My list\npath,label\nz.png,x\nb.png,x\n\nC:\\a.png,y\nc.png,\n")
    with pytest.raises(SetupError, match=r"(?s)row 3: z.png: the file is missing.*row 6: C:/a.png"):
        load_images("manifest", root=path)
    data = load_images("manifest", root=path, skip_unreadable=True)
    assert (data.classes, data.train.labels.tolist()) == (["x"], [0, -1])


def test_size_is_limited(write):
    with pytest.raises(SetupError, match="5,000,000 rows"):
        read_manifest(write(b"path" + b"\n" * 5_000_001))
    with (path := write(CLEAN)).open("r+b") as file:
        file.truncate(table.MAX_BYTES + 1)
    with pytest.raises(SetupError, match="512 MiB"):
        read_manifest(path)
