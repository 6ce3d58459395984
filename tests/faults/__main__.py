"""The fault simulator: `python -m tests.faults FIRST LAST`, or one seed, to replay it aloud."""

import argparse
import logging
import sys
from collections import Counter

from tests.faults.simulation import Simulation


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int, nargs="?")
    args = parser.parse_args()
    if args.last is None:
        print(dict(Simulation(args.first, print).run()))
        return 0
    logging.disable()
    seeds, seen, failed = range(args.first, args.last + 1), Counter(), 0
    for seed in seeds:
        try:
            seen += Simulation(seed).run()
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {error!r:.200}", flush=True)
    print(f"{len(seeds) - failed} of {len(seeds)} seeds passed, through {dict(seen)}")
    return int(failed > 0)


sys.exit(main())
