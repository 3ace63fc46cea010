"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}
_TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_SPACES = " \u00a0\u202f'’"
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 or 1.234: a fraction in one country, thousands in another


def is_blank(cell: str) -> bool:
    return cell.casefold() in _BLANKS


def truth(cell: str) -> float | None:
    return _TRUTHS.get(cell.casefold())


def number(cell: str, decimal: str) -> float | None:
    """The value of a cell, given the decimal mark. Digits may be grouped in threes."""
    cell = cell.replace("\u2212", "-")
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}]"
    if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({group}\d{{3}})+([{decimal}]\d*)?", cell):
        cell = re.sub(group, "", cell)
    if decimal == ",":
        cell = "" if "." in cell else cell.replace(",", ".")
    return float(cell) if _PLAIN.fullmatch(cell) else None


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """The mark that these cells use. Raises `ValueError` where a wrong guess would be out by a factor of 1,000."""
    marked = [cell.replace("\u2212", "-") for cell in cells if "," in cell or "." in cell]
    usual = "," if delimiter == ";" else "."
    doubtful = [cell for cell in marked if _EITHER.fullmatch(cell)]
    clear = (cell for cell in marked if not _EITHER.fullmatch(cell))
    shown = {mark for cell in clear for mark in ".," if number(cell, mark) is not None}
    if len(shown) == 1:
        return shown.pop()
    for cell in doubtful:
        if usual not in cell:
            raise ValueError(f"{cell!r} could be a fraction or a number of thousands. Pass decimal=',' or decimal='.'.")
    return usual
