"""The summary tables: a row per case, with geometric means."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import geometric_mean


@dataclass
class Result:
    table: str
    seconds: dict  # by contender; "ours" and the peers
    name: str
    step: str = ""
    flops: tuple = ()  # on the live taps, and on those that land inside the maps
    note: str = ""

    def ratios(self):
        """To the first peer, and to the fastest."""
        peers = [seconds for name, seconds in self.seconds.items() if name != "ours"]
        return peers[0] / self.seconds["ours"], min(peers) / self.seconds["ours"]


def print_tables(results, peak, write):
    tables = defaultdict(list)
    for result in results:
        tables[result.table].append(result)
    for title, rows in tables.items():
        wide = max(16, *(len(row.name) for row in rows))
        write(f"\n{title} (first peer: {next(name for name in rows[0].seconds if name != 'ours')})")
        write(" " * (wide + 18) + "ms  GFLOP/s  of peak  inside   x first  x best")
        steps = defaultdict(list)
        for row in rows:
            seconds, (masked, best) = row.seconds["ours"], row.ratios()
            steps[row.step].append((masked, best))
            speed = " " * 25
            if row.flops:
                useful, inside = (flops / seconds for flops in row.flops)
                speed = f"{useful / 1e9:8.1f} {useful / peak:8.0%} {inside / peak:7.0%}"
            fastest = min(row.seconds.keys() - {"ours"}, key=row.seconds.get)
            ratios = f"{masked:9.2f} {best:7.2f} {fastest}"
            write(f"{row.name:{wide}} {row.step:9} {seconds * 1e3:9.3f} {speed} {ratios} {row.note}".rstrip())
        for step, ratios in steps.items():
            if len(ratios) > 1:
                masked, best = zip(*ratios, strict=True)
                means = f"{geometric_mean(masked):9.2f} {geometric_mean(best):7.2f}"
                write(f"{'geometric mean':{wide}} {step:9} {'':35} {means} (least {min(best):.2f})")
