"""Finding a line of one recording in another by its code, so that edits elsewhere do not matter."""

import polars as pl


def with_text(lines: pl.DataFrame) -> pl.DataFrame:
    """Adds the `text` by which each line is known, and sorts the lines as `pair` needs them."""
    # Without its text, a line is known only by where it is.
    text = pl.coalesce(
        pl.col("code").str.replace_all(r"\s+#.*$|\s+", ""),
        pl.format("{}:{}", pl.col("file").str.replace(".*/", ""), "line"),
        pl.lit(""),
    )
    return lines.with_columns(text=text).sort(pl.col("file").str.len_chars(), "file", "line")


def pair(old: pl.DataFrame, new: pl.DataFrame, same_place_first: bool = False) -> pl.DataFrame:
    """Pair lines with the same code, in order: first within a function, then wherever they are.

    The columns of `old` gain the prefix `before_`. `row` is a line's position in `new`.
    """
    old = old.with_row_index("row").select(pl.all().name.prefix("before_"))
    new = new.with_row_index("row")
    pairs = pl.DataFrame(schema={"before_row": pl.UInt32, "row": pl.UInt32})
    for key in [["text", "file", "line"]] * same_place_first + [["text", "caller"], ["text"]]:
        old_key = [f"before_{name}" for name in key]
        left = old.filter(~pl.col("before_row").is_in(pairs["before_row"].implode()))
        right = new.filter(~pl.col("row").is_in(pairs["row"].implode()))
        found = left.with_columns(nth=pl.int_range(pl.len()).over(old_key)).join(
            right.with_columns(nth=pl.int_range(pl.len()).over(key)),
            left_on=[*old_key, "nth"],
            right_on=[*key, "nth"],
        )
        pairs = pl.concat([pairs, found.select(pairs.columns)])
    return old.join(pairs, on="before_row", how="left").join(
        new, on="row", how="full", coalesce=True
    )
