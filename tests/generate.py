"""Hold the engines of many random graphs to the reference. See docs/testing.md."""

import argparse
import os
import sys

from generated.campaign import Bench, draw
from generated.cases import Recipe


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--optimised", action="store_true", help="slower, but it can find faults of LLVM itself")
    parser.add_argument("--digests", type=argparse.FileType("a", 1), help="gets a line for each graph that agreed")
    parser.add_argument("recipes", nargs="*", type=Recipe.parse, help="from a report, to judge only these")
    options = parser.parse_args()
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # for the worker, whose small products NumPy need not share out
    recipes = options.recipes or draw(options.count, options.seed)
    recipes = [recipe.optimised() for recipe in recipes] if options.optimised else recipes
    compared, failures, elements, sharp = set(), 0, 0, 0
    with Bench() as bench:
        for number, recipe in enumerate(recipes, 1):
            verdict = bench.judge(recipe)
            if verdict.fault:
                failures += 1
                print(bench.report(recipe, verdict), flush=True)
            elif verdict.elements:
                compared.add(verdict.digest)
                elements, sharp = elements + verdict.elements, sharp + verdict.sharp
                if options.digests:
                    print(verdict.digest, file=options.digests)
            if number % 500 == 0 or number == len(recipes):
                print(
                    f"{number} drawn, {failures} failed, {len(compared)} distinct graphs agreed "
                    f"on {elements:,} elements, {sharp / max(elements, 1):.0%} of them within a sharp bound.",
                    flush=True,
                )
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
