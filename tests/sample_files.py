"""One tiny set of bags, written in every format as its publishers write it."""

import gzip
import io

import h5py
import numpy as np
import pandas as pd
from scipy import sparse
from scipy.io import savemat

from stablemil.data.files.rows import objects

X = np.array([[1.5, 0, 42], [-2.25, 0.5, 40], [0.125, 0, 38], [3.5, 1.5, 0], [0, 2.5, 37]])
OWNERS, Y, SIZES = np.array([0, 0, 1, 1, 2]), np.array([1, 0, 1]), [2, 2, 1]
MARKS = np.array([0, 1, 0, 0, 1])
IDS = ["001", "Müller", "TCGA-AB-1234.5f3c"]
FRAME = pd.DataFrame(
    {"bag": np.array(IDS)[OWNERS], "label": Y[OWNERS]} | dict(zip("abc", X.T, strict=True))
)
CSV = FRAME.to_csv(index=False, lineterminator="\n")


def lines(template, separator=","):
    rows = [
        template.format(
            row=row,
            bag=bag + 1,
            name=IDS[bag],
            y=Y[bag],
            sign=f"{2 * Y[bag] - 1:+}",
            mark=MARKS[row],
            x=separator.join(f"{value:g}" for value in X[row]),
            pairs=" ".join(f"{j + 1}:{value:g}" for j, value in enumerate(X[row]) if value),
            braced=",".join(f"{j + 1} {value:g}" for j, value in enumerate(X[row]) if value),
        )
        for row, bag in enumerate(OWNERS)
    ]
    return "\n".join(rows) + "\n"


ATTRIBUTES = "".join(f"@attribute {name} numeric\n" for name in "abc")
FLAT = "@relation r\n@attribute id {1,2,3}\n" + ATTRIBUTES + "@attribute class {0,1}\n@data\n"
RELATIONAL = (
    "% a comment\n@RELATION 'a b'\n\n@ATTRIBUTE id {1,2,3}\n@attribute bag relational\n"
    f"{ATTRIBUTES}@end bag\n@attribute class {{0,1}}\n@data\n"
    r'1,"1.5,0,42\n-2.25,0.5,40",1' + "\n"
    r"2,'0.125,0,38\n3.5,1.5,0\n',0" + "\n"
    "3,'{1 2.5,2 37}',1\n"
)
KEEL = (
    "@relation r\n@attribute Bag{1, 2, 3}\n@attribute a real [-3.0, 4.0]\n@attribute b real[0, 3]\n"
    "@attribute c integer [0, 42]\n@attribute Musk {0, 1}\n@inputs Bag, a, b, c\n"
    "@outputs Musk\n@data\n"
)


def matlab(variables, **options):
    savemat(file := io.BytesIO(), variables, **options)
    return file.getvalue()


def _put(group, name, value):
    if isinstance(value, dict):
        node, kind = group.create_group(name), "struct"
        for field, part in value.items():
            _put(node, field, part)
    elif sparse.issparse(value):
        node, kind, value = group.create_group(name), "double", sparse.csc_array(value)
        node["data"], node["ir"], node["jc"] = value.data, value.indices, value.indptr
        node.attrs["MATLAB_sparse"] = np.uint64(value.shape[0])
    elif (value := np.atleast_2d(value)).dtype == object:
        store, kind = group.file.require_group("#refs#"), "cell"
        references = [_put(store, str(len(store)), part).ref for part in value.T.flat]
        node = group.create_dataset(name, value.T.shape, h5py.ref_dtype)
        node[...] = np.reshape(references, value.T.shape)
    elif value.dtype.kind == "U":
        rows = [text.ljust(value.itemsize // 4) for text in value.flat]
        codes = np.array([[ord(letter) for letter in row] for row in rows], np.uint16)
        node, kind = group.create_dataset(name, data=codes.T), "char"
        node.attrs["MATLAB_int_decode"] = np.int32(2)  # UTF-16
    else:
        node, kind = group.create_dataset(name, data=value.T.astype(float)), "double"
    node.attrs["MATLAB_class"] = np.bytes_(kind)
    return node


def matlab_hdf5(variables, change=lambda file: None):
    with h5py.File(buffer := io.BytesIO(), "w", userblock_size=512) as file:
        for name, value in variables.items():
            _put(file, name, value)
        change(file)
    return b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\2IM" + buffer.getvalue()[128:]


def cell_array(*columns):
    return np.column_stack([objects(column) for column in columns])


BAGS = np.split(X, [2, 4])
ANDREWS = {
    "features": sparse.csc_array(X),
    "bag_ids": (OWNERS + 1).astype(np.uint8),
    "labels": sparse.csc_array(2.0 * Y[None, OWNERS] - 1),
    "comment": "made up",
}
PRTOOLS = {
    "data": X,
    "nlab": Y[OWNERS, None] + 1,
    "lablist": np.array(["negative", "positive"]),
    "ident": {"ident": np.arange(1, 6)[:, None], "milbag": np.array(IDS)[OWNERS]},
}
CELLS = cell_array(BAGS, Y, np.split(MARKS[:, None], [2, 4]))


def saved(method, frame=FRAME):
    getattr(frame, method)(file := io.BytesIO(), index=False)
    return file.getvalue()


def samples():
    """The content of a file in each format, by the file's name."""
    text = {
        "long.csv": CSV,
        "long.tsv": CSV.replace(",", "\t"),
        "first.csv": lines("{y},{bag},{x}"),
        "last.csv": lines("{name},{x},{y}"),
        "second.csv": lines("{name},{y},{x}"),
        "indexed.csv": lines("{row},{bag},{y},{x}"),
        "musk.data": lines("{name},{bag}_{row}+1,{x},{y}."),
        "single.data": lines("{bag},{x},{y}."),
        "spaced.txt": "% bag, label, instance\n" + lines(" {bag} {y}  {row} {mark} {x} ", " "),
        "relational.arff": RELATIONAL,
        "flat.arff": FLAT + lines("{bag},{x},{y}"),
        "sparse.arff": FLAT + lines("{{0 {bag},{braced},4 {y}}}").replace(",4 0", ""),
        "keel.dat": KEEL + lines("{bag}, {x}, {y}", ", "),
        "light.svm": "# made up\n" + lines("{row}:{bag}:{sign} {pairs} # remark"),
    }
    return {name: content.encode() for name, content in text.items()} | {
        "long.csv.gz": gzip.compress(CSV.encode(), mtime=0),
        "long.parquet": saved("to_parquet"),
        "long.xlsx": saved("to_excel"),
        "andrews.mat": matlab(ANDREWS),
        "prtools.mat": matlab({"x": PRTOOLS}),
        "cells.mat": matlab({"data": CELLS}),
        "compressed.mat": matlab({"data": CELLS}, do_compression=True),
        "andrews73.mat": matlab_hdf5(ANDREWS),
        "prtools73.mat": matlab_hdf5({"x": PRTOOLS}),
        "cells73.mat": matlab_hdf5({"data": CELLS}),
    }


def write(folder, content, name="file.csv"):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name
