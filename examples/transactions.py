"""Simulate a raw table of card transactions with the rare label `is_fraud`, and write it as Parquet.

The label is drawn first, and each column then has one distribution for legitimate rows and another for fraud. Fraud is
more frequent at night, on new accounts, in some trades, at compromised merchants and with some words in `memo`. Over
time, prices rise and more merchants are compromised. `is_disputed` is recorded after the event, so it leaks the label.
"""

import argparse
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

FIRST_DAY, DAY_COUNT, SECONDS_PER_DAY = np.datetime64("2024-03-01"), 100, 86_400
ROWS_PER_CUSTOMER, NEW_ACCOUNT_DAYS = 10, 45
MERCHANT_COUNT, COMPROMISED_MERCHANT_COUNT = 150, 12
# The relative frequency of each value in (legitimate rows, fraud).
TRADE_CODES = {4111: (9, 4), 4829: (2, 6), 5311: (9, 8), 5411: (20, 9), 5541: (12, 10), 5732: (3, 9), 5812: (16, 7)}
TRADE_CODES |= {5944: (2, 5), 6051: (1, 4), 7011: (5, 5), 7832: (5, 2), 8062: (4, 1)}
ENTRY_MODES = {"chip": (45, 22), "contactless": (30, 22), "online": (21, 42), "stripe": (4, 14)}
CARD_TYPES = {"credit": (50, 45), "debit": (44, 37), "prepaid": (6, 18)}
MEMO_PHRASES = {"weekly shopping": (30, 18), "monthly plan": (20, 10), "store pickup": (25, 17), "new order": (20, 25)}
MEMO_PHRASES |= {"express delivery": (3, 15), "prepaid voucher": (2, 15)}


def simulate_transactions(
    row_count: int = 30_000, *, fraud_rate: float = 0.03, burst_size: int = 1, seed: int = 0
) -> pa.Table:
    """Return `row_count` transactions in time order, of which the fraction `fraud_rate` is fraud.

    Fraud occurs in bursts of `burst_size` rows, which differ only in their key, time, amount and `is_disputed`.
    """
    if not (row_count > 0 and 0 <= fraud_rate <= 1 and burst_size > 0):
        raise ValueError(f"Expected positive {row_count=} and {burst_size=}, and {fraud_rate=} from 0 to 1.")
    random = np.random.RandomState(seed)  # unlike Generator, it has the same stream in every version of NumPy
    burst_count = int(row_count * fraud_rate / burst_size)
    event_count = row_count - burst_count * (burst_size - 1)  # an event is a legitimate row or a burst
    is_fraud = np.arange(event_count) < burst_count

    def draw_mask(legitimate_probability: float, fraud_probability: float) -> NDArray[np.bool_]:
        return random.rand(event_count) < np.where(is_fraud, fraud_probability, legitimate_probability)

    def draw_values(frequencies: dict[Any, tuple[int, int]]) -> NDArray[Any]:
        weights = np.transpose(list(frequencies.values()))
        legitimate, fraud = (random.choice(list(frequencies), event_count, p=row / row.sum()) for row in weights)
        return np.where(is_fraud, fraud, legitimate)

    day = random.randint(DAY_COUNT, size=event_count)
    hour = random.normal(np.where(draw_mask(0.04, 0.3), 2.5, 14.5), 2.8) % 24

    # Customers are sorted by signup day, so those who exist on a day are a prefix, and the new ones are its end.
    signup_days = np.linspace(-900, DAY_COUNT, max(row_count // ROWS_PER_CUSTOMER, 100)).astype(int)
    first_new_customer, customer_count = np.searchsorted(signup_days, [day - NEW_ACCOUNT_DAYS, day])
    customer = random.randint(first_new_customer * draw_mask(0, 0.25), customer_count)

    # The first merchants are compromised: two thirds of them from the start, and the others one by one.
    compromised_count = COMPROMISED_MERCHANT_COUNT * (2 * DAY_COUNT + day) // (3 * DAY_COUNT) + 1
    merchant = random.randint(np.where(draw_mask(0, 0.35), compromised_count, MERCHANT_COUNT))

    terminal = {
        "entry_mode": draw_values(ENTRY_MODES),
        "km_from_home": random.lognormal(2 + 0.8 * is_fraud, 1.2).round(1),
    }
    references = random.randint(10_000, 100_000, event_count).astype(str)
    card_type = draw_values(CARD_TYPES)
    events = pa.table(
        {
            "customer_id": 200_000 + random.permutation(len(signup_days))[customer],
            "signup_date": FIRST_DAY + signup_days[customer],
            "merchant_id": 10_000 + random.choice(90_000, MERCHANT_COUNT, replace=False)[merchant],
            "trade_code": draw_values(TRADE_CODES),
            "terminal": pa.StructArray.from_arrays(terminal.values(), terminal, mask=pa.array(draw_mask(0.05, 0.05))),
            "memo": pa.array(np.char.add(np.char.add(draw_values(MEMO_PHRASES), " #"), references)),
            **{f"card_{name}": (card_type == name).astype(np.int32) for name in CARD_TYPES},
        }
    )
    event_seconds = day * SECONDS_PER_DAY + (hour * 3600).astype(int)
    event_amounts = random.lognormal(3.4 + 0.5 * is_fraud + 0.2 * day / DAY_COUNT, 0.9)

    event = np.repeat(np.arange(event_count), np.where(is_fraud, burst_size, 1))
    seconds = event_seconds[event] + random.randint(600, size=row_count)
    order = np.argsort(seconds, kind="stable")
    event, times = event[order], FIRST_DAY + seconds[order].astype("timedelta64[s]")
    amounts = (event_amounts[event] * random.uniform(0.9, 1.1, row_count)).round(2)
    rows = events.take(event)
    return pa.table(
        {
            "transaction_id": 1_000_001 + np.arange(row_count),
            "event_time": pa.array(times).cast(pa.timestamp("us", "UTC")),
            "event_date": times.astype("datetime64[D]"),
            "amount": pa.array(amounts).cast(pa.decimal128(10, 2)),
            **dict(zip(rows.column_names, rows.columns)),
            "is_disputed": random.rand(row_count) < np.where(is_fraud[event], 0.95, 0.001),
            "is_fraud": is_fraud[event].astype(np.int32),
        }
    )


def prepare_features(transactions: pa.Table) -> pa.Table:
    """Return the label and the features that the simulation depends on, as a baseline for models of the raw table."""
    columns = transactions.flatten()
    unchanged_names = [*(f"card_{name}" for name in CARD_TYPES), "is_fraud"]
    return pa.table(
        {
            "hour": pc.hour(columns["event_time"]),
            "account_days": pc.days_between(columns["signup_date"], columns["event_date"]),
            "amount": columns["amount"].cast(pa.float64()),
            "merchant": columns["merchant_id"].cast(pa.string()),
            "trade": columns["trade_code"].cast(pa.string()),
            "entry_mode": columns["terminal.entry_mode"],
            "km_from_home": columns["terminal.km_from_home"],
            "memo_phrase": pc.replace_substring_regex(columns["memo"], r" #\d+", ""),
            **{name: columns[name] for name in unchanged_names},
        }
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path")
    parser.add_argument("--row-count", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--fraud-rate", type=float, default=argparse.SUPPRESS)
    parser.add_argument("--burst-size", type=int, default=argparse.SUPPRESS)
    parser.add_argument("--seed", type=int, default=argparse.SUPPRESS)
    arguments = vars(parser.parse_args())
    output_path = arguments.pop("output_path")
    pq.write_table(simulate_transactions(**arguments), output_path, row_group_size=100_000)
