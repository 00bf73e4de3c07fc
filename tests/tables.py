"""Tables for the tests of reading them."""

from datetime import date, timedelta

import numpy as np
import pyarrow as pa


def customers(n_rows):
    """Ids, numbers in different units, a category, a boolean and a date, with gaps."""
    rng = np.random.default_rng(0)

    def gappy(values):
        return pa.array(values, mask=rng.random(n_rows) < 0.05)

    return pa.table(
        {
            "customer_id": rng.permutation(n_rows) + 10_000,
            "age": gappy(rng.integers(18, 80, n_rows)),
            "region": gappy(rng.choice(["north", "south", "east", "west"], n_rows)),
            "income": gappy(rng.lognormal(10.5, 0.6, n_rows).round(2)),
            "visits": rng.poisson(4, n_rows),
            "member": rng.random(n_rows) < 0.3,
            "signup": [date(2020, 1, 1) + timedelta(int(days)) for days in rng.integers(1000, size=n_rows)],
        }
    )


class WordLengths:
    """A text model whose vectors can be worked out by hand: a text's words and characters."""

    name = "lengths@0"

    def embed(self, texts, notes=None):
        return np.array([[len(text.split()), len(text)] for text in texts], np.float32)
