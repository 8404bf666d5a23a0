"""Put the textbook's claims about schedules to the test: `python -m benchmarks.textbook [CLAIM ...]`.

Prints a table for each experiment and draws the pictures of "Choosing a schedule".
"""

import argparse

import torch

from benchmarks.textbook.claims import CLAIMS
from benchmarks.textbook.pictures import draw
from benchmarks.textbook.runs import seconds_spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("claims", nargs="*", metavar="CLAIM", help=f"any of {', '.join(CLAIMS)}; by default all")
    chosen = parser.parse_args().claims or CLAIMS
    if strange := set(chosen) - set(CLAIMS):
        parser.error(f"unknown claim {min(strange)}: choose from {', '.join(CLAIMS)}")
    torch.set_num_threads(1)
    for claim in chosen:
        tables = CLAIMS[claim]()
        print(f"\n## {CLAIMS[claim].__doc__}")
        for title, rows in tables.items():
            print(f"\n{title}")
            for label, row in rows.items():
                print(f"  {label!s:30}", *(f"{column} {value:<9.4g}" for column, value in row.items()), flush=True)
        draw(claim, tables)
    print(f"\n{len(seconds_spent)} runs, {sum(seconds_spent.values()) / 60:.1f} CPU minutes")


if __name__ == "__main__":
    main()
