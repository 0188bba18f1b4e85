"""Tables of labels, as people save and type them."""

import os

import pytest
from openpyxl import Workbook

from ensemblab.errors import UserError
from ensemblab.sources import columns
from ensemblab.sources.own import list_own
from listed import listed, paint

CSV = "path,label,split\nimg/a 1.png,cat,train\nimg/é.png,ägg,train\nimg/c.png,cat,val\nimg/d.png,ägg,test\n"
SPLITS = {"train": {1: "cat", 2: "ägg"}, "val": {3: "cat"}, "test": {4: "ägg"}}
BODY = CSV.partition("\n")[2]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("my photos")
    paint(folder, {"img/a 1.png": 1, "img/é.png": 2, "img/c.png": 3, "img/d.png": 4})
    paint(folder, {f"{shade}.png": shade for shade in range(8)})
    return folder


def with_columns(root, **given):
    """The listing of a table of images 0.png, 1.png..., which has these columns."""
    given = {"label": "aabbaabb"[: len(next(iter(given.values())))], **given}
    lines = [";".join([f"{n}.png", *map(str, row)]) for n, row in enumerate(zip(*given.values(), strict=True))]
    (root / "list.csv").write_bytes("\n".join([";".join(["path", *given]), *lines]).encode())
    return list_own(root / "list.csv", 4)


@pytest.mark.parametrize(
    "table",
    [
        CSV,
        "\ufeff" + CSV.replace(",", ";").replace("\n", "\r\n"),
        CSV.replace(",", "\t").replace("/", "\\"),
        CSV.replace("path,label,split", " File Name , CLASS,Split").replace("test", "Test"),
        CSV.replace("\n", ",\n,,,\n\n"),
        "My photos;;\n\n" + CSV.replace(",", ";"),
        CSV.replace(",cat,", ', "cat",').replace("img", "./img"),
        CSV.replace("\n", "\0\n"),
        BODY,
        BODY.replace(",", " "),
        "Bild;Art;Teil\n" + BODY.replace(",", ";"),
        "\n".join(",".join(line.split(",")[::-1]) for line in BODY.splitlines()),
    ],
)
def test_a_table_with_or_without_a_header_reads_as_the_clean_one(root, table):
    assert listed(root, table) == SPLITS


@pytest.mark.parametrize("labels", [("0", "1"), ("image", "id"), ("golden retriever", "pug"), ("train", "bus")])
def test_a_list_may_have_spaces_in_its_paths_and_any_label(tmp_path, labels):
    paint(tmp_path, {"img/leaf (0).png": 1, "img/leaf 1, b.PNG": 2})
    (tmp_path / "train.txt").write_text("img/leaf (0).png {}\r\n\nimg/leaf 1, b.PNG \t{}\n".format(*labels))
    assert listed(tmp_path / "train.txt") == {"train": {1: labels[0], 2: labels[1]}}


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (CSV.replace("c.png", "gone.png").replace("test", "holdout"), r"(?s)line 4: .*gone\.png.*line 5: .*`holdout`"),
        ('path,label\nimg/c.png,cat\nimg/d.png,"dog\nimg/é.png,cat\n', "line 3: .* quote left open"),
        (CSV.replace("cat,val", ",val"), "line 4: no label"),
        (CSV.replace("cat,val", "#N/A,val"), "line 4: .*error #N/A"),
        (CSV.replace("cat,val", "cat,"), "line 4: no split"),
        (CSV.replace("cat,val", "cat, tabby,val"), "line 4: more cells"),
        (CSV.replace("d.png", "../img/c.png"), "line 5: .* already on line 4"),
        (CSV.replace("path,", "file,image,"), "any of the columns file, image"),
        ("path,label\n", "lists no images"),
        ("0.png\n1.png\n", "needs a header"),
        ("0.png,cat,p1\n1.png,dog,p2\n", "any of `cat`, `p1` could be the label"),
        ("0.png 3 17\n1.png 4 17\n", "any of `3`, `17` could be the label"),
        ("0.png cat\n\n1.png\n", "line 3: no label"),
    ],
)
def test_a_faulty_table_names_the_line_and_the_cause(root, table, cause):
    with pytest.raises(UserError, match=cause):
        listed(root, table)


def test_utf_16_is_read_and_an_encoding_that_could_only_be_guessed_is_refused(root):
    (root / "list.csv").write_bytes(CSV.encode("utf-16"))
    assert listed(root / "list.csv") == SPLITS
    (root / "list.csv").write_bytes(CSV.encode("cp1252"))
    with pytest.raises(UserError, match="not UTF-8"):
        listed(root / "list.csv")


@pytest.mark.skipif(os.name == "nt", reason="no file's name has a backslash there")
def test_a_backslash_may_be_part_of_a_name(tmp_path):
    paint(tmp_path, {r"a\b.png": 1, "a/b.png": 9, r"c\d.png": 2, "e/f.png": 3})
    assert listed(tmp_path, "path,label\na\\b.png,x\nc\\d,y\ne\\f.png,y\n") == {"train": {1: "x", 2: "y", 3: "y"}}


def test_a_workbook_is_read_with_its_numbers_and_merged_cells(root, monkeypatch):
    book = Workbook()
    book.active.append(["Notes on this study"])
    sheet = book.create_sheet("Labels")
    for row in [["Scans"], [], ["ID", "Class", "Patient"], [0, 1, "A"], [1, 2.0], [2, "1", "B"], [3, 2, "C"]]:
        sheet.append(row)
    sheet.merge_cells("C4:C5")
    book.save(path := root / "labels.xlsx")
    assert listed(path) == {"train": {0: "1", 1: "2", 2: "1", 3: "2"}}
    assert list_own(path, 4).groups.tolist() == [0, 0, 2, 3]
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(UserError, match="on the sheets Labels, Labels Copy"):
        listed(path)
    sheet["XFD1048576"] = "stray"
    book.save(path)
    with pytest.raises(UserError, match="limit of 20,000,000 cells"):
        listed(path)
    monkeypatch.setattr(columns, "MAX_WORKBOOK_BYTES", 1000)
    with pytest.raises(UserError, match="unpacks to more than the limit"):
        listed(path)
    path.write_text(CSV)
    with pytest.raises(UserError, match="cannot be read as a workbook"):
        listed(path)


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["1", "1.0", "1,00", "2.0"], ["1", "1", "1", "2.0"]),
        (["Cat", "cat", "cat", "CAT\0", "dog"], ["cat", "cat", "cat", "cat", "dog"]),
        (["big\u00a0cat", "big  cat ", "\u200bbig cat", "é", "e\u0301"], ["big cat"] * 3 + ["é"] * 2),
        (["A", "a", "1.1", "1.10", "01", "1", "1,000"], ["A", "a", "1.1", "1.10", "01", "1", "1,000"]),
    ],
)
def test_spellings_of_one_label_are_one_class_and_no_others_are(root, labels, names):
    listing = with_columns(root, label=labels)
    assert [listing.classes[label] for label in listing.labels] == names
    assert len(listing.classes) == len(set(names))


@pytest.mark.parametrize(
    "column", ["group", "patient_id", "PatientID", "Subject", "case no.", "lesion_id", "video_name", "StudyInstanceUID"]
)
def test_groups_are_found_under_their_usual_names_and_missing_values_are_none(root, column):
    cells = ["17", "P4", "17.0", "p4", "NA", "NA", "", "9"]
    assert with_columns(root, **{column: cells}).groups.tolist() == [0, 1, 0, 1, 4, 5, 6, 7]


@pytest.mark.parametrize(
    ("ids", "groups"),
    [
        ({"video": "uuvwxxyz", "subject": "ABBCDEF-"}, [0, 0, 0, 3, 4, 4, 6, 7]),
        ({"patient_id": "12345678", "lesion_id": "87654321"}, list(range(8))),
        ({"lesion_id": "12121212", "patient_id": "AABBCCDD"}, [0, 0, 2, 2, 4, 4, 6, 6]),
        ({"case": "01010101", "patient_age": "12345678"}, None),
        ({"subject_id": "11221122"}, None),
    ],
    ids=["linked by either", "ids of two kinds", "numbered within each patient", "no ids", "the label again"],
)
def test_several_id_columns_make_one_grouping(root, ids, groups):
    found = with_columns(root, **ids).groups
    assert (None if found is None else found.tolist()) == groups


@pytest.mark.parametrize("column", ["patient_id", "Subject", "video"])
def test_a_column_of_groups_is_never_guessed_to_be_the_label(root, column):
    with pytest.raises(UserError, match=f"`{column}` is taken for groups"):
        listed(root, f"path,{column}\n0.png,ann\n1.png,bob\n")


@pytest.mark.parametrize("column", ["patient_id", "sex"])
def test_a_test_table_with_another_column_and_no_labels_is_set_aside(tmp_path, column):
    paint(tmp_path, {f"{shade}.png": shade for shade in range(4)})
    (tmp_path / "train.csv").write_text(f"id,{column},label\n0,7,0\n1,8,1\n")
    (tmp_path / "test.csv").write_text(f"id,{column}\n2,0\n3,1\n")
    assert list_own(tmp_path, 4).splits.tolist() == ["train", "train"]
    (tmp_path / "train.csv").write_text("id,breed\n0,0\n1,1\n")
    (tmp_path / "test.csv").write_text("id,breed\n2,0\n3,1\n")
    assert list_own(tmp_path, 4).splits.tolist() == ["train", "train", "test", "test"]


def test_the_label_is_guessed_beside_a_column_of_groups(root):
    assert listed(root, "id,patient_id,breed\n0,0,pug\n1,1,lab\n2,1,pug\n") == {"train": {0: "pug", 1: "lab", 2: "pug"}}
    assert listed(root, "id,patient_id,cat,dog\n0,0,1,0\n1,1,0,1\n") == {"train": {0: "cat", 1: "dog"}}


def test_groups_reach_across_the_tables_of_several_splits(tmp_path):
    paint(tmp_path, {f"{shade}.png": shade for shade in range(4)})
    (tmp_path / "train.csv").write_text("id,label,patient\n0,a,P\n1,b,Q\n2,b,R\n")
    (tmp_path / "test.csv").write_text("id,label,Patient\n3,a,Q\n")
    assert list_own(tmp_path, 4).groups.tolist() == [0, 1, 2, 1]
