"""Prints a ring all-reduce as an MSCCL XML plan, for tests that need one for any rank count."""

import argparse

PROTOCOLS = ("Simple", "LL", "LL128")


def ring_plan(ranks: int, protocol: str) -> str:
    # The chunk that a step handles moves back by one each time, as it follows the data round.
    kinds = ["s", *["rrs"] * (ranks - 2), "rrcs", *["rcs"] * (ranks - 2), "r"]
    header = (
        f'<algo name="ring" coll="allreduce" ngpus="{ranks}" nchunksperloop="{ranks}" '
        f'nchannels="1" proto="{protocol}" inplace="1" outofplace="1" minBytes="0" maxBytes="0">'
    )
    lines = [header]
    for rank in range(ranks):
        lines.append(f'<gpu id="{rank}" i_chunks="{ranks}" o_chunks="{ranks}" s_chunks="0">')
        lines.append(
            f'<tb id="0" send="{(rank + 1) % ranks}" recv="{(rank - 1) % ranks}" chan="0">'
        )
        for step, kind in enumerate(kinds):
            chunk = (rank - step) % ranks
            lines.append(
                f'<step s="{step}" type="{kind}" srcbuf="i" srcoff="{chunk}" dstbuf="o" '
                f'dstoff="{chunk}" cnt="1" depid="-1" deps="-1" hasdep="0"/>'
            )
        lines.append("</tb></gpu>")
    return "\n".join([*lines, "</algo>\n"])


def rank_count(text: str) -> int:
    """An argument type."""
    if not text.isdecimal() or not 2 <= int(text) <= 256:
        raise argparse.ArgumentTypeError("expected a number from 2 to 256")
    return int(text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", type=rank_count)
    parser.add_argument("protocol", choices=PROTOCOLS)
    arguments = parser.parse_args()
    print(ring_plan(arguments.ranks, arguments.protocol), end="")
