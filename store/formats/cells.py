"""What the cells of a CSV file spell."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from eigenstream.store.formats.columns import Kind
from eigenstream.store.labels import MISSING, number_in

NULLS = [*sorted(MISSING), " "]
FLAGS = frozenset(["True", "False", "TRUE", "FALSE", "true", "false"])
COMMA_NUMBER = r"^\s*[-+]?\d+,\d+([eE][-+]?\d+)?\s*$"
THOUSANDS = r"^\s*[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?\s*$"
_SCALAR = r"np\.\w+\(([^)]*)\)"  # as NumPy 2 prints the numbers of a list
_VECTOR = re.compile(r"\s*[\[({]\s*[-+.\d](?:[-+.,\de\s]+|nan|inf)*+[\])}]\s*", re.IGNORECASE)
# Numbers as a spreadsheet shows them, or as the ends of a list. They are refused as they are read,
# where other text would be passed over.
_SHOWN = re.compile(
    r"\s*[\[({]?[-+−]?[$€£¥]?\s?(\d+|\d{1,3}([,.'\s]\d{3})+)([.,]\d*)?([eE][-+]\d+)?\s?[-%$€\])}]?\s*"
)


def kind_of(cells: Sequence[str]) -> Kind:
    """By most of a column's cells, so that a stray word is refused where it stands."""
    with suppress(ValueError):  # as most columns are, and far faster
        if not math.isnan(sum(map(float, cells or [""]))):
            return Kind.NUMBERS
    if not (cells := [cell for cell in cells if cell.strip() not in MISSING]):
        return Kind.NULLS
    lists = [re.sub(_SCALAR, r"\1", cell) for cell in cells if cell.lstrip()[0] in "[({"]
    if 2 * len(lists := list(filter(_VECTOR.fullmatch, lists))) > len(cells):
        return Kind.VECTORS if any("." in cell for cell in lists) else Kind.INTEGER_LISTS
    numbers = [c for c in cells if _SHOWN.fullmatch(c) or c in FLAGS or number_in(c) is not None]
    return Kind.NUMBERS if 2 * len(numbers) >= len(cells) else Kind.OTHER


def vectors_in(cells: Any) -> Any:
    """Cells such as [1, 2] from a list, [1. 2.] from NumPy and {1,2} from PostgreSQL."""
    with suppress(pa.ArrowInvalid):  # most often no number needs trimming
        return pc.split_pattern(pc.ascii_trim(cells, "[]"), ", ").cast(pa.list_(pa.float64()))
    if pc.any(pc.starts_with(cells, "[np.")).as_py():
        cells = pc.replace_substring_regex(cells, _SCALAR, r"\1")
    inner = pc.ascii_trim(cells, "[](){} \t\r\n")
    absent = pc.is_in(pc.utf8_slice_codeunits(inner, 0, 8), pa.array(NULLS))
    inner = pc.if_else(absent, None, inner) if absent.true_count else inner
    commas = pc.any(pc.match_substring(inner, ",")).as_py()
    words = pc.split_pattern(inner, ",") if commas else pc.ascii_split_whitespace(inner)
    values = pc.ascii_trim_whitespace(words.flatten()).cast(pa.float64())
    return pa.ListArray.from_arrays(words.offsets, values, mask=words.is_null())
