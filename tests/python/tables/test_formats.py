"""Each format, written by its own library, gives the rows of the same table as CSV."""

import contextlib
import datetime
import io
import pickle
import sqlite3
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedlane._src.readers import array_cells, limits
from public_data.formats import write_leaf
from tables.samples import (
    CLEAN,
    COLUMNS,
    HEADER,
    ROWS,
    ClientData,
    DataError,
    arrays,
    as_csv,
    bits,
    clean_bits,
    load_table,
    pooled,
    save,
)

pytestmark = pytest.mark.filterwarnings("error::fedlane.errors.FedlaneWarning")
IMAGES = np.random.default_rng(0).integers(0, 256, (4, 5, 6, 3), np.uint8)


@pytest.fixture
def frame():
    return pd.read_csv(
        io.StringIO(CLEAN),
        dtype={"site": str},
        keep_default_na=False,
        na_values={"income": [""]},
        parse_dates=["visit"],
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda df: df,
        lambda df: df.convert_dtypes(),
        lambda df: df.astype(object),
        lambda df: df.astype({"city": "category", "site": "category", "age": np.uint8}),
        lambda df: df.set_index("site"),
        lambda df: df.assign(income=[1250.5, "?", "23000.25", -310.75, 4100, 0.5, 1.125]),
        lambda df: df.assign(visit=df.visit.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
        lambda df: df.assign(visit=df.visit.dt.date),
        pa.Table.from_pandas,
    ],
)
def test_dataframe(tmp_path, frame, change):
    assert bits(ClientData.from_dataframe(change(frame), **COLUMNS)) == clean_bits(tmp_path)


def test_dataframe_is_copied_and_numbers_name_clients():
    frame = pd.DataFrame({2: [7.0, 2.0**53], 0: [1.5, 2.5], 1: [True, False]})
    data = ClientData.from_dataframe(frame, client_column=2, label_column=1, scale=False)
    frame.iloc[:, 1] = 0.0
    assert data.client_ids == ["7", str(2**53)]
    assert [a.tolist() for a in pooled(data)] == [[[1.5], [2.5]], [1, 0]]
    assert data.preprocessing.classes == ["False", "True"]


def test_parquet(tmp_path, frame):
    frame.index = [9, 3, 4, 1, 8, 6, 2]
    frame.to_parquet(tmp_path / "t.parquet", row_group_size=3)
    data = ClientData.from_file(tmp_path / "t.parquet", client_column=0, label_column=-1)
    assert bits(data) == clean_bits(tmp_path)
    with pytest.raises(DataError, match="delimiter= cannot be used"):
        ClientData.from_file(tmp_path / "t.parquet", delimiter=";", **COLUMNS)


def workbook(corner=(1, 1), header=True):
    book = openpyxl.Workbook()
    typed = [
        [site, int(age), float(income) if income else None, city, visit, outcome]
        for site, age, income, city, visit, outcome in ROWS
    ]
    for i, row in enumerate([HEADER] * header + typed):
        for j, value in enumerate(row):
            cell = book.active.cell(corner[0] + i, corner[1] + j, value)
            if value == "=1+1":
                cell.data_type = "s"
            elif value == "007":
                cell.value, cell.number_format = 7, "000"
            elif j == 4 and value != "visit":
                cell.value = datetime.date.fromisoformat(value)
    return book


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("corner", [(1, 1), (4, 3)])
def test_xlsx(tmp_path, corner, header):
    book = workbook(corner, header)
    if corner != (1, 1):
        book.active["A1"] = "Patients"
        book.active["D20"].number_format = "0.00"
        book.create_sheet("About", 0)["A1"] = "Collected in 2024"
    book.save(tmp_path / "t.xlsx")
    data = ClientData.from_file(tmp_path / "t.xlsx", client_column=0, label_column=-1)
    assert bits(data) == clean_bits(tmp_path)


def test_xlsx_in_doubt(tmp_path):
    book, path = workbook(), tmp_path / "t.xlsx"
    book.copy_worksheet(book.active).title = "Later"
    book["Later"]["B3"] = "=B2+13"
    book.save(path)
    with pytest.raises(DataError, match="'Sheet', 'Later'; pass sheet="):
        ClientData.from_file(path, **COLUMNS)
    assert bits(ClientData.from_file(path, sheet=0, **COLUMNS)) == clean_bits(tmp_path)
    with pytest.raises(DataError, match="cell B3 has a formula without its result"):
        ClientData.from_file(path, sheet="Later", **COLUMNS)


def test_npz(tmp_path):
    path, y = tmp_path / "t.npz", np.array([[1], [0], [0], [1]], ">i2")
    np.savez_compressed(path, x=IMAGES, y=y, who=np.array(["7", "007", "7", "007"]))
    data = ClientData.from_file(path, client_column="who")
    np.testing.assert_array_equal(arrays(data["7"])[0], IMAGES[[0, 2]] / np.float32(255))
    assert arrays(data["007"])[1].tolist() == [0, 1]

    np.savez(path, x=np.array([[1, 2], [3, np.nan]]), y=[0, 1])
    with pytest.raises(DataError, match=r"row 1 \(from 0\), column 'x' has the value nan"):
        ClientData.from_file(path)["t"]
    np.savez(path, x=IMAGES, y=[0, 1])
    with pytest.raises(DataError, match=r"x is \(4, 5, 6, 3\), y is \(2,\)"):
        ClientData.from_file(path)
    np.savez(path, x=np.array([{}, {}]), y=[0, 1])
    with pytest.raises(DataError, match="pickled objects, which are never loaded"):
        ClientData.from_file(path)


@pytest.mark.parametrize("member", ["x.npy", "xl/workbook.xml"])
def test_archives_are_refused_by_what_they_declare(tmp_path, member):
    path = tmp_path / "archive"
    for size, message in (limits.MAX_BYTES + 1, "the limit is"), (2**29, "500 times"):
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(member, b"0")
            archive.infolist()[0].file_size = size
        with pytest.raises(DataError, match=message):
            ClientData.from_file(path)


def test_npy_that_declares_more_than_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(DataError, match="is truncated"):
        ClientData.from_file(tmp_path / "t.npz")


def test_folder_of_files_saved_in_different_ways(tmp_path):
    folder = tmp_path / "sites"
    folder.mkdir()
    save(folder, "x,kind,y\n1.5,a,no\n2.5,b,yes\n", "007.csv")
    save(folder, "Y;Kind;X;\nyes;c;3,5;\n".encode("utf-16"), "7.2024.TXT")
    pd.DataFrame({"x": [4], "kind": ["a"], "y": ["no"]}).to_parquet(folder / "7.parquet")
    for other in "README.txt", ".hidden.csv", "~$lock.xlsx", "notes.md":
        save(folder, "not a table", other)
    data = ClientData.from_file(folder, scale=False)
    assert {client: [a.tolist() for a in arrays(rows)] for client, rows in data.items()} == {
        "007": [[[1.5, 1, 0, 0], [2.5, 0, 1, 0]], [0, 1]],
        "7": [[[4, 1, 0, 0]], [0]],
        "7.2024": [[[3.5, 0, 0, 1]], [1]],
    }
    assert "Not read: 'README.txt', 'notes.md'" in data.preprocessing.describe()
    assert ClientData.from_file(folder, client_column="kind").client_ids == ["a", "b", "c"]

    save(folder, "x,kind,y\n1,a,no\n2,a,no\nmany,b,yes\n", "8.csv")
    with pytest.raises(DataError, match=r"8\.csv, row 4, column 'x'"):
        ClientData.from_file(folder)
    save(folder, "x,y\n1,no\n", "8.csv")
    with pytest.raises(DataError, match=r"8\.csv lacks 'kind'"):
        ClientData.from_file(folder)


def test_folder_without_headers(tmp_path):
    save(tmp_path, "63.0,2.3,6.0,0\n67.0,1.5,3.0,2\n", "processed.a.data")
    save(tmp_path, as_csv([[32, ".7", "?", 1], [34, "?", "?", 0]]), "processed.b.data")
    data = ClientData.from_file(
        tmp_path, label_column=-1, label_above=0, scale=False, categorical_columns=[2]
    )
    x, y = pooled(data)
    expected = [[63, 2.3, 0, 0, 1], [67, 1.5, 0, 1, 0], [32, 0.7, 0, 0, 0], [34, 1.5, 1, 0, 0]]
    np.testing.assert_array_equal(x, np.float32(expected))
    assert y.tolist() == [0, 1, 1, 0]
    assert data.preprocessing.feature_names[-2:] == ["column_2=3", "column_2=6"]


def test_folder_of_arrays(tmp_path):
    np.savez(tmp_path / "a.npz", x=IMAGES[:1], y=[0])
    np.savez(tmp_path / "b.npz", x=IMAGES[1:], y=[1, 0, 1])
    data = pickle.loads(pickle.dumps(ClientData.from_file(tmp_path, scale=False)))
    np.testing.assert_array_equal(arrays(data["b"])[0], IMAGES[1:])


def test_array_columns_in_a_dataframe_and_in_parquet(tmp_path):
    frame = pd.DataFrame({"v": [[1, 2], [3, 4], [5, 6]], "w": [7, 8, 9], "y": [0, 1, 0]})
    pq.write_table(pa.Table.from_pandas(frame), tmp_path / "t.parquet", row_group_size=2)
    for source in frame, tmp_path / "t.parquet":
        x, _ = pooled(load_table(source, test_fraction=0, scale=False)[0])
        assert x.tolist() == [[1, 2, 7], [3, 4, 8], [5, 6, 9]]
    frame.at[2, "v"] = [5]
    for source in frame, pa.Table.from_pandas(frame):
        with pytest.raises(DataError, match=r"row 2 \(from 0\), column 'v'.*pad"):
            pooled(ClientData.from_dataframe(source))


def test_hugging_face(tmp_path, frame, monkeypatch):
    datasets = pytest.importorskip("datasets")
    table = datasets.Dataset.from_pandas(frame)
    assert bits(ClientData.from_dataframe(table, **COLUMNS)) == clean_bits(tmp_path)

    grids = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    dataset = datasets.Dataset.from_dict(
        {
            "image": list(map(Image.fromarray, IMAGES)),
            "grid": grids,
            "writer": ["b", "a", "b", "a"],
            "label": [2, 0, 0, 2],
        },
        datasets.Features(
            image=datasets.Image(),
            grid=datasets.Array2D((2, 3), "float32"),
            writer=datasets.Value("string"),
            label=datasets.ClassLabel(names=["zebra", "ant", "cat"]),
        ),
    ).select([3, 2, 1, 0])
    with pytest.raises(DataError, match="choose with feature_columns"):
        ClientData.from_dataframe(dataset, client_column="writer")
    data = ClientData.from_dataframe(dataset, client_column="writer", feature_columns="grid")
    np.testing.assert_array_equal(arrays(data["a"])[0], grids[[3, 1]])

    opened, open_image = [], array_cells._open_image
    monkeypatch.setattr(
        array_cells, "_open_image", lambda *a: opened.append(a[1]) or open_image(*a)
    )
    data = ClientData.from_dataframe(dataset, client_column="writer", drop_columns="grid")
    x, y = arrays(data["b"])
    assert opened == [0, 1, 3]  # the first row, for its shape, and this client's
    np.testing.assert_array_equal(x, IMAGES[[2, 0]] / np.float32(255))
    assert data.preprocessing.decode(y).tolist() == ["zebra", "cat"]

    dataset.to_parquet(tmp_path / "t.parquet")
    saved = ClientData.from_file(
        tmp_path / "t.parquet", client_column="writer", drop_columns="grid"
    )
    np.testing.assert_array_equal(arrays(saved["b"])[0], x)


def test_federated_formats_are_handed_on(tmp_path):
    leaf = write_leaf(tmp_path / "leaf.json", {"a": ([[1.0], [2.0]], [0, 1])})
    train, test = load_table(leaf, test_fraction=0.5)
    assert (len(train["a"]), len(test["a"])) == (1, 1)
    assert ClientData.from_file(tmp_path).client_ids == ["a"]
    with pytest.raises(DataError, match=r"label_column= cannot be used with .* LEAF"):
        ClientData.from_file(tmp_path, label_column=0)
    play = save(tmp_path, "ANN:\nHello, Bob.\n\nBOB:\nHello, Ann.\n", "play.txt")
    assert ClientData.from_file(play).client_ids == ["ANN", "BOB"]
    play.write_bytes(play.read_text().replace("\n", "\r").encode("utf-16"))
    assert ClientData.from_file(play, encoding="utf-16").client_ids == ["ANN", "BOB"]
    with contextlib.closing(sqlite3.connect(tmp_path / "t.db")) as database:
        database.execute("CREATE TABLE other (a)")
    with pytest.raises(DataError, match="not in TFF's format"):
        ClientData.from_file(tmp_path / "t.db")


@pytest.mark.parametrize("kind", ["npz", "xlsx"])
@pytest.mark.parametrize(
    ("record", "offset", "value"),
    [(b"\1\2", 6, 215), (b"\1\2", 8, 1), (b"\1\2", 10, 99), (b"\1\2", 10, 12), (b"\5\6", 19, 1)],
    ids=["version", "password", "unknown-method", "other-method", "start"],
)
def test_a_damaged_directory_of_an_archive(tmp_path, kind, record, offset, value):
    path = tmp_path / f"table.{kind}"
    if kind == "npz":
        np.savez(path, site=np.arange(4), x=np.arange(4.0), outcome=np.arange(4) % 2)
    else:
        pd.DataFrame(ROWS, columns=HEADER).to_excel(path, index=False)
    first, *records = path.read_bytes().split(b"PK" + record)
    at = offset - 4
    changed = [it[:at] + bytes([value]) + it[at + 1 :] for it in records]
    path.write_bytes((b"PK" + record).join([first, *changed]))
    with pytest.raises(DataError, match=r"damaged|cannot be read"):
        ClientData.from_file(path, **COLUMNS)


def test_parquet_text_that_is_not_utf_8(tmp_path):
    path = tmp_path / "table.parquet"
    pq.write_table(pa.table({"x": ["12 kg", "3 kg"], "y": [0, 1]}), path, compression="none")
    path.write_bytes(path.read_bytes().replace(b"12 kg", b"12 \x93g"))
    with pytest.raises(DataError, match="damaged"):
        ClientData.from_file(path)
