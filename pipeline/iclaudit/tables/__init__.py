"""Readers that turn a user's CSV, workbook, Parquet or JSON file, or DataFrame, into a `Context`.

Start at `reading.read_table`. A table goes through these steps:

1. `files`, `text_files` and `workbooks` load it into a DataFrame, within the sizes in `limits`.
2. `grid` removes what is not data, and `cells` parses each column and infers what it holds.
3. `totals` refuses rows that summarise other rows.
4. `features`, `categories` and `labels` select the columns and encode them as floats.
5. `table` handles missing values, and assembles the `Context` that `context` defines.

Whatever is left out gets a note for the user, and whatever is ambiguous raises an `InputError`.
"""
