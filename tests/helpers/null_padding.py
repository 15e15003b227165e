"""Simulate the null padding of rows read from an Arrow table."""


def pad_with_nulls(column):
    """Recursively add to each dict in `column` the keys that only other dicts have, with the value `None`."""
    column = list(column)
    dict_indexes = [index for index, value in enumerate(column) if isinstance(value, dict)]
    keys = dict.fromkeys(key for index in dict_indexes for key in column[index])
    values_by_key = {key: iter(pad_with_nulls(column[index].get(key) for index in dict_indexes)) for key in keys}
    for index in dict_indexes:
        column[index] = {key: next(values_by_key[key]) for key in keys}
    if list_indexes := [index for index, value in enumerate(column) if isinstance(value, list)]:
        items = iter(pad_with_nulls(item for index in list_indexes for item in column[index]))
        for index in list_indexes:
            column[index] = [next(items) for _ in column[index]]
    return column
