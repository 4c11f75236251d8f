"""Plain text tables."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[object]], text_columns: int = 0) -> str:
    """The first `text_columns` are aligned left, and the rest right."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{'<' if index < text_columns else '>'}{width}}}" for index, width in enumerate(widths))
    return "\n".join(template.format(*row).rstrip() for row in cells)
