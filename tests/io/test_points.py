import gzip
import json
import tracemalloc

import meshio
import numpy as np
import pandas as pd
import pypcd4
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from seatrial.core.errors import InputError, SeatrialWarning
from seatrial.io.points import PointFormat, read_point_sets, read_points, stream_point_sets
from seatrial.io.tables import TableFormat

# Exact in bfloat16. One vertex is repeated and one belongs to no face: mesh libraries merge or drop those.
POINTS = np.array([[0.5, -1, 2], [3, 4.25, 5], [0.5, -1, 2], [7, 8, -9.5], [1, 0, 0]])
FACES = [("triangle", np.array([[4, 1, 0]], np.int32))]
PLY = "ply\nformat {} 1.0\nelement vertex 5\nproperty float x\nproperty float y\nproperty float z\n{}end_header\n"
PCD = (
    "# .PCD v0.7\nVERSION .7\nFIELDS normal x y z _\nSIZE 4 4 4 4 1\nTYPE F F F F U\nCOUNT 2 1 1 1 4\nWIDTH 5\n"
    "HEIGHT 1\nVIEWPOINT 0 0 0 1 0 0 0\nPOINTS 5\nDATA {}\n"
)
CAMERA = "element camera 1\nproperty float view_px\n"


def lines(form="{} {} {}"):
    return "".join(form.format(*point) + "\n" for point in POINTS)


def safetensors_file(kind, shape, data):
    header = json.dumps({"points": {"dtype": kind, "shape": shape, "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


CONTENTS = {
    "plain.xyz": lines(),
    "tabs.XYZ": "# a scan\n\n" + lines("{}\t{}\t{}"),
    "counted.xyz": "5\n" + lines(),
    "molecule.xyz": "5\n\n" + lines("C {} {} {}"),
    "commas.xyz": lines("{},{},{}"),
    "decimal-commas.xyz": lines().replace(".", ","),
    "named.xyz": "red,z,y,x\n" + lines("255,{2},{1},{0}"),
    "cloudcompare.xyz": "//X Y Z\n" + lines(),
    "coloured.obj": "# note\nmtllib a.mtl\n" + lines("v  {} {} {} 1 0 0\nvn 0 0 1\nvt 0 1") + "f 1/1/1 2/2/2 3//3\n",
    "decimal-commas.obj": lines("v {} {} {}").replace(".", ","),
    "windows.obj": lines("v {} {} {}").replace("\n", "\r\n").encode("utf-8-sig"),
    "modelnet.off": "OFF5 1 0\n" + lines() + "4 0 1 2 3\n",
    "coloured.off": "COFF\n# note\n5 0 0\n\n" + lines("{} {} {} 255 0 0 255"),
    "pcl.ply": (PLY.format("ascii", CAMERA) + lines() + "0\n").replace("\n", "\r\n"),
    "big-endian.ply": PLY.format("binary_big_endian", "").encode() + POINTS.astype(">f4").tobytes(),
    "windows.pcd": (PCD.format("ascii") + lines("0 1 {}\t{} {} 0 0 0 0 ")).replace("\n", "\r\n"),
    "padded.pcd": PCD.format("binary").encode() + np.pad(POINTS, ((0, 0), (2, 1))).astype("<f4").tobytes() + bytes(99),
    "misnamed.dat": PLY.format("ascii", "") + lines(),
    "packed.obj.gz": gzip.compress(lines("v {} {} {}").encode()),
    "bfloat16.safetensors": safetensors_file(
        "BF16", [5, 3], (POINTS.astype("<f4").view("<u4") >> 16).astype("<u2").tobytes()
    ),
    "embeddings.jsonl": "".join(json.dumps({"vector": point}) + "\n" for point in POINTS.tolist()),
}
WRITERS = {
    "float32.npy": lambda path: np.save(path, POINTS.astype(np.float32)),
    "float16.npy": lambda path: np.save(path, POINTS.astype(np.float16)),
    "big-endian.npy": lambda path: np.save(path, POINTS.astype(">f8")),
    "fortran.npy": lambda path: np.save(path, np.asfortranarray(POINTS)),
    "records.npy": lambda path: np.save(path, np.rec.fromarrays(POINTS.T, names="x,y,z")),
    "one.npz": lambda path: np.savez(path, points=POINTS),
    "one.safetensors": lambda path: safetensors.numpy.save_file({"points": POINTS}, path, {"note": "a"}),
    "table.parquet": lambda path: pd.DataFrame(POINTS, columns=list("xyz")).to_parquet(path),
    "binary.ply": lambda path: meshio.write_points_cells(path, POINTS, FACES, {"quality": np.ones(5)}),
    "ascii.ply": lambda path: meshio.write_points_cells(path, POINTS, FACES, binary=False),
    "compressed.pcd": lambda path: pypcd4.PointCloud.from_xyz_points(POINTS).save(path),
    "meshio.obj": lambda path: meshio.write_points_cells(path, POINTS, FACES),
    "meshio.off": lambda path: meshio.write_points_cells(path, POINTS, FACES),
}


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def save(name, content=None):
        path = tmp_path / name
        content = CONTENTS.get(name) if content is None else content
        if content is None:
            WRITERS[name](path)
        elif isinstance(content, np.ndarray):
            np.save(path, content)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def in_blocks(path, rows):
    return stream_point_sets([path, path], PointFormat())[0].blocks(rows)


@pytest.mark.filterwarnings("error::seatrial.core.errors.SeatrialWarning")
@pytest.mark.parametrize("name", [*CONTENTS, *WRITERS])
def test_every_format_gives_the_points_in_file_order_whole_and_in_blocks(saved, name):
    path = saved(name)
    np.testing.assert_array_equal(read_points(path).values, POINTS)
    blocks = list(in_blocks(path, rows=2))
    assert [len(block) for block in blocks] == [2, 2, 1]
    np.testing.assert_array_equal(np.concatenate(blocks), POINTS)


@pytest.mark.parametrize("name", ["float32.npy", "fortran.npy", "one.safetensors"])
def test_floats_are_mapped_and_not_copied(saved, name):
    values = read_points(saved(name)).values
    assert isinstance(values.base, np.memmap)
    assert not values.flags.writeable


def test_a_gzipped_array_is_read(saved):
    packed = saved("a.npy.gz", gzip.compress(saved("fortran.npy").read_bytes()))
    np.testing.assert_array_equal(read_points(packed).values, POINTS)


def test_blocks_take_a_small_part_of_the_files_size_in_memory(saved):
    path = saved("large.npy", np.ones((100_000, 16), np.float32))
    tracemalloc.start()
    total = sum(block.sum() for block in in_blocks(path, rows=1000))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1_600_000
    assert peak < path.stat().st_size / 10


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_each_tensor_is_found_among_others_of_any_type(saved, pack):
    kinds = ("float64", "float32", "bfloat16", "float16", "int64", "int8", "bool")
    tensors = {kind: (POINTS + shift).astype(kind) for shift, kind in enumerate(kinds)}
    path = saved("many.dat", pack(safetensors.numpy.save(tensors | {"scale": np.ones(3, "float8_e4m3fn")})))
    for kind, tensor in tensors.items():
        np.testing.assert_array_equal(
            read_points(path, PointFormat(TableFormat(sheet=kind))).values, tensor.astype(float)
        )


def test_a_tensor_is_chosen_by_name(saved):
    path = saved("model.safetensors", safetensors.numpy.save({"bias": np.ones(3), "embedding": POINTS}))
    np.testing.assert_array_equal(read_points(path, PointFormat(TableFormat(sheet="embedding"))).values, POINTS)
    with pytest.raises(InputError, match=r"several tensors.*\n.*--sheet"):
        read_points(path)


def test_colours_in_an_xyz_file_are_left_out_with_a_warning(saved):
    with pytest.warns(SeatrialWarning, match="first three"):
        np.testing.assert_array_equal(read_points(saved("a.xyz", lines("{} {} {} 255 0 0"))).values, POINTS)


def test_named_columns_are_matched_by_name_and_a_dropped_one_may_be_in_one_file_only(saved):
    first, second = saved("a.csv", "id,x,y,z\n" + lines("p,{},{},{}")), saved("b.csv", "Z,x,y\n" + lines("{2},{0},{1}"))
    one, other = read_point_sets([first, second], PointFormat(drop=["id"]))
    np.testing.assert_array_equal([one.values, other.values], [POINTS, POINTS])
    for stream in stream_point_sets([first, second], PointFormat(drop=["id"])):
        assert stream.width == 3
        np.testing.assert_array_equal([next(stream.blocks(9)) for _ in range(2)], [POINTS, POINTS])


def test_columns_without_names_are_dropped_by_number(saved):
    np.testing.assert_array_equal(read_points(saved("float32.npy"), PointFormat(drop=["1"])).values, POINTS[:, [0, 2]])


def test_tables_that_share_no_name_are_paired_by_position_only_when_that_is_stated(saved):
    files = saved("a.csv", "a,b\n1,2\n"), saved("b.csv", "d,c\n3,4\n")
    with pytest.raises(InputError, match="--by-position"):
        read_point_sets(files, PointFormat())
    assert read_point_sets(files, PointFormat(by_position=True))[1].values.tolist() == [[3, 4]]


def test_a_scanners_nan_points_are_left_out_on_request(saved):
    path = saved("a.pcd", CONTENTS["windows.pcd"].replace("3.0\t4.25 5.0", "nan nan nan"))
    with pytest.raises(InputError, match=r"a.pcd, row 1.*\n.*--missing drop"):
        read_points(path)
    with pytest.warns(SeatrialWarning, match="left out 1 of 5 points"):
        points = read_points(path, PointFormat(skip_missing=True))
    np.testing.assert_array_equal(points.values, POINTS[points.gaps.file_rows(np.arange(4))])
    assert points.gaps.rows.tolist() == [1]


def test_transposed_turns_arrays_and_leaves_meshes_and_named_columns(saved):
    for other in ("binary.ply", "table.parquet"):
        one, other = read_point_sets([saved("a.npy", POINTS.T), saved(other)], PointFormat(transposed=True))
        np.testing.assert_array_equal([one.values, other.values], [POINTS, POINTS])


@pytest.mark.parametrize("read", [read_point_sets, stream_point_sets])
@pytest.mark.parametrize(
    ("second", "drop", "message"),
    [
        ("x,y,w\n1,2,3\n", [], 'only a.csv has "z"; only b.csv has "w"'),
        ("1,2\n3,4\n", [], "a.csv has 3 dimensions, and b.csv has 2"),
        ("x,y,z\n1,2,3\n", ["zz"], 'no column "zz" in a.csv or b.csv.\nDid you mean "z"'),
        ("x,y,z\n1,2,3\n", list("xyz"), "no column is left"),
    ],
)
def test_a_pair_that_does_not_fit_is_refused(saved, read, second, drop, message):
    with pytest.raises(InputError, match=message):
        read([saved("a.csv", "x,y,z\n1,2,3\n"), saved("b.csv", second)], PointFormat(drop=drop))


@pytest.mark.parametrize("read", [read_points, lambda path: list(in_blocks(path, rows=2))], ids=["whole", "blocks"])
@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npy", np.where(POINTS == 8, np.nan, POINTS), "a.npy, row 3, column 1: expected a finite number"),
        ("a.npy", np.empty((0, 3)), "a.npy is empty"),
        ("a.npy", np.ones((2, 2, 2)), r"found shape \(2, 2, 2\)"),
        ("a.npy", np.array([{}]), "pickled objects"),
        ("a.npy", POINTS * 1j, "complex"),
        ("a.safetensors", safetensors_file("F32", [9, 9], bytes(12)), "invalid shape"),
        ("a.safetensors", (10**9).to_bytes(8, "little") + b"{}", "header too large"),
        ("a.safetensors", safetensors_file("F32", [1, 3], bytes(12))[:-1], "cut short"),
        ("a.safetensors", safetensors_file("F8_E4M3", [1, 3], bytes(3)), "type F8_E4M3"),
        ("a.obj", "v 1 2 3\nv 1 2\n", "a.obj, line 2: expected the 3 coordinates"),
        ("a.obj", "v 1 2 3\nv 1 nan 3\n", "a.obj, row 1, column 1"),
        ("a.obj", "f 1 2 3\n", "no vertices"),
        ("a.off", "OFF\n9 0 0\n" + lines(), "promises 9 vertices and holds 5"),
        ("a.off", "OFF\n6 1 0\n" + lines() + "3 0 1 2\n", "line 8"),
        ("a.off", "4OFF\n1 0 0\n1 2 3 4\n", "line 1: expected"),
        ("a.ply", PLY.format("binary_little_endian", "").encode() + bytes(50), "promises 5 vertices and holds 4"),
        ("a.ply", PLY.format("ascii", "property quad w\n"), "line 7"),
        ("a.ply", PLY.format("ascii", "").replace(" x", " u"), "Name the coordinates"),
        ("a.pcd", CONTENTS["padded.pcd"][:-123], "promises 5 vertices and holds 4"),
        ("a.pcd", PCD.format("binary_compressed") + "short", "damaged"),
        ("a.pcd", PCD.format("ascii").replace(" x", " u"), "Name the coordinates"),
        ("a.pcd", lines(), "expected a PCD header"),
        ("a.xyz", 2 * ("5\n\n" + lines("C {} {} {}")), "line 8: the file goes on"),
        ("a.xyz", lines("7 {} {} {}"), "looks like an id"),
        ("a.xyz", 3 * ("0.5 " * 20 + "\n"), "--point-per column"),
        ("a.xyz", "", "empty"),
        ("a.xyz", "7\n" + lines(), "promises 7 vertices and holds 5"),
        ("a.csv", "x,y,label\n1,2,cat\n", '--drop "label"'),
        ("a.csv", "x,y\n1,2\n3,\n", 'row 1 .*column "y"'),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_a_bad_file_is_refused_with_its_place(saved, read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(name, content))


@pytest.mark.filterwarnings("ignore::seatrial.core.errors.SeatrialWarning")
@pytest.mark.parametrize(
    "name", ["binary.ply", "ascii.ply", "meshio.off", "float32.npy", "one.safetensors", "padded.pcd", "compressed.pcd"]
)
@given(place=st.integers(0, 999), byte=st.binary(max_size=2), cut=st.booleans())
def test_a_damaged_file_gives_finite_points_or_an_input_error(saved, name, place, byte, cut):
    content = saved(name).read_bytes()
    place %= len(content)
    try:
        values = read_points(saved(f"b-{name}", content[:place] + byte + (b"" if cut else content[place + 1 :]))).values
    except InputError:
        return
    assert values.size
    assert np.isfinite(values).all()
