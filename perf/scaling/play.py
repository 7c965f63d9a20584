"""Plays one round's transfers in SimGrid, and prints its seconds. It runs in a Python that has only SimGrid.

An owner fills its cells in order, as they come free. It also takes its own pieces in order, one at a time.
"""

import json
import sys

import simgrid

MODEL = ["network/model:CM02", "network/TCP-gamma:0", "network/crosstraffic:0"]  # latency, and fair shares


def main() -> None:
    scenario = json.load(sys.stdin)
    engine = simgrid.Engine(["play", *(f"--cfg={setting}" for setting in MODEL), "--log=root.thres:error"])
    zone, owners = simgrid.NetZone.create_full_zone("machine"), scenario["owners"]
    hosts = [zone.create_host(str(index), 1.0).seal() for index in range(len(owners))]
    links = {
        name: zone.create_link(name, float(bandwidth)).set_latency(float(latency)).seal()
        for name, (bandwidth, latency) in scenario["links"].items()
    }
    for ends, names in scenario["routes"].items():
        source, taker = (hosts[int(end)].netpoint for end in ends.split())
        zone.add_route(source, taker, None, None, [simgrid.LinkInRoute(links[name]) for name in names], False)
    zone.seal()
    cells = [simgrid.Semaphore(scenario["cells"]) for _ in owners]
    offers = {ends: simgrid.Semaphore(0) for ends in scenario["routes"]}

    def fill(me: int) -> None:
        for taker, seconds in owners[me]["sends"]:
            cells[me].acquire()
            simgrid.this_actor.sleep_for(seconds)
            offers[f"{me} {taker}"].release()

    def take(me: int) -> None:
        for source, size, seconds in owners[me]["work"]:
            if source is not None:
                offers[f"{source} {me}"].acquire()
                simgrid.Comm.sendto(hosts[source], hosts[me], size)
                cells[source].release()
            simgrid.this_actor.sleep_for(seconds)

    for index, host in enumerate(hosts):
        for part in (fill, take):
            simgrid.Actor.create(f"{part.__name__} {index}", host, part, index)
    engine.run()
    print(simgrid.Engine.clock)


if __name__ == "__main__":
    main()
