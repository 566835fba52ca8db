"""Reading a Hermitian matrix from a Matrix Market file, or saying what is wrong with it."""

import bz2
import gzip
import io
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
_NUMBERS: dict[str, list[type]] = {"pattern": [], "complex": [float, float], "integer": [int]}


def read_hermitian(path: Path) -> Any:
    """Return the matrix in a file, which may be compressed, as sparse and in double precision."""
    try:
        open_file = _OPENERS.get(path.suffix, open)
        with open_file(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            matrix = _parse(file.read())
    except (OSError, EOFError, zlib.error, ValueError, OverflowError) as error:
        raise ValueError(f"cannot read {path}: {error}") from None
    rows, columns = matrix.shape
    if not (rows == columns > 0 and np.isfinite(matrix.data).all() and _is_hermitian(matrix)):
        raise ValueError(f"{path} does not hold a finite symmetric matrix")
    return matrix / 2 + matrix.conj().T / 2


def _parse(text: str) -> Any:
    *_, layout, field, symmetry = scipy.io.mminfo(io.StringIO(text))
    # SciPy reads each number up to the first character that it does not know, so that 3.5D+01 and
    # 3,5 become 3.5 and 3. NumPy refuses them.
    numbers = _NUMBERS.get(field, [float])
    kinds = [int, int, *numbers] if layout == "coordinate" else numbers
    _sizes, *entries = (line for line in text.splitlines() if line.partition("%")[0].strip())
    if entries:
        table = np.loadtxt(entries, dtype=[("", kind) for kind in kinds], comments="%", ndmin=1)
        if layout == "coordinate" and symmetry != "general":
            # SciPy mirrors every entry, so one that is given on both sides would count twice.
            places = set(table[["f0", "f1"]].tolist())
            if any(row > column and (column, row) in places for row, column in places):
                raise ValueError(f"it is marked {symmetry} but lists both triangles: say general")
    return 1.0 * scipy.sparse.csr_array(scipy.io.mmread(io.StringIO(text), spmatrix=False))


def _is_hermitian(matrix: Any) -> bool:
    """Judge each entry by the lesser of its row and column, so that a huge one hides nothing."""
    sizes = abs(matrix).sum(0) + abs(matrix).sum(1)
    gaps = abs(matrix - matrix.conj().T).tocoo()
    return bool((gaps.data <= 1e-6 * np.minimum(sizes[gaps.row], sizes[gaps.col])).all())
