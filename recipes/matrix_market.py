"""Reading a Hermitian matrix from a Matrix Market file, or saying what is wrong with it.

NumPy reads the numbers, because SciPy's own reader takes 3.5D+01 for 3.5, fills a cut file with
zeros, and can crash on a last line that ends in a space.
"""

import bz2
import gzip
import warnings
import zlib
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import scipy.sparse

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_FIELDS: dict[str, list[tuple[str, type]]] = {
    "real": [("real", float)],
    "double": [("real", float)],
    "integer": [("real", int)],
    "complex": [("real", float), ("imaginary", float)],
    "pattern": [],
}


def read_hermitian(path: Path) -> Any:
    """Return the matrix in a file, which may be compressed, as sparse and in double precision."""
    try:
        open_file = _OPENERS.get(path.suffix, open)
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            matrix = _parse(file)
    except (OSError, EOFError, zlib.error, ValueError, OverflowError, MemoryError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    if not (np.isfinite(matrix.data).all() and _is_hermitian(matrix)):
        raise ValueError(f"{path} does not hold a finite symmetric matrix")
    return matrix / 2 + matrix.conj().T / 2


def _parse(file: TextIO) -> Any:
    match file.readline().lower().split():
        case [
            "%%matrixmarket",
            "matrix",
            "coordinate" | "array" as layout,
            field,
            "general" | "symmetric" | "hermitian" as symmetry,
        ] if field in _FIELDS:
            is_array, is_triangle = layout == "array", symmetry != "general"
        case _:
            raise ValueError("it does not begin like %%MatrixMarket matrix array real symmetric")
    sizes = next(filter(None, (line.partition("%")[0].split() for line in file)), [])
    if len(sizes) != (2 if is_array else 3) or not int(sizes[0]) == int(sizes[1]) > 0:
        raise ValueError(f"its sizes {sizes} are not those of a square {layout} matrix")
    n = int(sizes[0])
    count = (n * (n + 1) // 2 if is_triangle else n * n) if is_array else int(sizes[2])

    places = [] if is_array else [("row", int), ("column", int)]
    with warnings.catch_warnings(action="ignore"):  # that there are no entries
        table = np.loadtxt(file, places + _FIELDS[field], comments="%", ndmin=1)
    if len(table) != count:
        raise ValueError(f"it should have {count} entries, and has {len(table)}")
    values = np.ones(count) if field == "pattern" else table["real"].astype(float)
    if field == "complex":
        values = values + 1j * table["imaginary"]
    if is_array:  # column by column
        columns, rows = np.triu_indices(n) if is_triangle else np.divmod(np.arange(count), n)
    else:
        rows, columns = table["row"] - 1, table["column"] - 1
        if ((np.minimum(rows, columns) < 0) | (np.maximum(rows, columns) >= n)).any():
            raise ValueError(f"its rows and columns must be numbered from 1 to {n}")

    matrix = scipy.sparse.csr_array((values, (rows, columns)), shape=(n, n))
    if not is_triangle:
        return matrix
    mirror = (matrix - scipy.sparse.diags_array(matrix.diagonal())).T
    if mirror.multiply(matrix != 0).count_nonzero():
        raise ValueError(f"it is marked {symmetry} but lists both triangles: say general")
    return matrix + (mirror.conj() if symmetry == "hermitian" else mirror)


def _is_hermitian(matrix: Any) -> bool:
    """Judge each entry by the lesser of its row and column, so that a huge one hides nothing."""
    sizes = abs(matrix).sum(0) + abs(matrix).sum(1)
    gaps = abs(matrix - matrix.conj().T).tocoo()
    return bool((gaps.data <= 1e-6 * np.minimum(sizes[gaps.row], sizes[gaps.col])).all())
