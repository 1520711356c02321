"""Small data sets for the estimators, and the fragments from which random tables are made."""

import numpy as np
import pandas as pd

SCRAPS = [*',;\t "\n\n\r#\0-.:%(e', "1", "1,234", "1e999", "x", "NA", "é", "\u0663", "1/2/24", "0000-01-01", "9 pm"]


def smooth(n=60, d=2, seed=0):
    random = np.random.default_rng(seed)
    x = random.uniform(0, 3, (n, d))
    return x, np.sin(2 * x[:, 0]) + 0.1 * random.normal(size=n)


def mixed(n=60, seed=0):
    x, y = smooth(n, seed=seed)
    site = np.random.default_rng(seed).choice(["north", "south", "west"], n)
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(x[:, 1] * 30, "D")
    return pd.DataFrame({"dose": 1e3 * x[:, 0], "site": site, "when": when}), 50 + 10 * y + 20 * (site == "south")
