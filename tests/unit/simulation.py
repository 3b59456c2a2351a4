"""A network of Ownership machines in simulated time. Reports go through the real encoding."""

import heapq
import random
from itertools import count, product

from agent.failover import reports
from agent.failover.ownership import Condition, Duty, Ownership
from agent.failover.reports import Cause, Claim


class Simulation:
    def __init__(self, seed, gateways=2, workers=1, addresses=2, interval=0.02):
        self.chance = random.Random(seed)
        self.now, self.queue, self.serial = 0.0, [], count()
        self.gateways, self.everyone = list(range(1, gateways + 1)), set(range(1, gateways + workers + 1))
        self.duties = {
            address: Duty(
                tuple(self.gateways[address % gateways :] + self.gateways[: address % gateways]),
                interval=interval,
            )
            for address in range(addresses)
        }
        self.machines, self.due, self.paused_until = {}, {}, {}
        # Heartbeats are blocked from one node to another; an unplugged node loses its link's frames too.
        self.blocked, self.unplugged, self.failing = set(), set(), set()
        self.loss, self.delay = 0.0, 0.0005
        self.history = []
        self.copies = False
        for node in self.everyone:
            self.start(node)
        self.at(1, self.every_second)

    def at(self, delay, action, *arguments):
        heapq.heappush(self.queue, (self.now + delay, next(self.serial), action, arguments))

    def start(self, node):
        self.machines[node] = machine = Ownership(node, self.now)
        self.paused_until[node] = 0
        self.configure(machine)
        self.tell_health(node)

    def configure(self, machine):
        machine.configure(dict(self.duties), self.everyone)

    def kill(self, node):
        self.machines.pop(node, None)

    def tell_health(self, node):
        def tell(machine):
            failing = node in self.failing
            machine.set_conditions(dict.fromkeys(self.duties, Condition(True, failing, failing)))
            machine.passed_at = {
                (each, Cause.HealthCheckFailed): self.now for each in self.duties if not failing
            }

        self.deliver(node, tell)

    def deliver(self, node, handle):
        if machine := self.machines.get(node):
            if self.now < self.paused_until[node]:
                self.at(self.paused_until[node] - self.now + 1e-9, self.deliver, node, handle)
                return
            handle(machine)
            # As in the real loop, all that has arrived is read before the next step.
            self.wake(node, 1e-6)

    def wake(self, node, delay):
        self.due[node] = token = object()
        self.at(delay, self.step, node, token)

    def step(self, node, token):
        machine = self.machines.get(node)
        if machine is None or token is not self.due[node]:
            return
        if self.now < self.paused_until[node]:
            self.wake(node, self.paused_until[node] - self.now + 1e-6)
            return
        before = set(machine.owned)
        outgoing, probe, _ = machine.step(self.now)
        self.history += [
            (self.now, node, address, machine.owned[address].cause.name)
            for address in machine.owned.keys() - before
        ]
        for peer, report in outgoing.items():
            if (node, peer) not in self.blocked:
                self.send(node, peer, self.hearing(node, reports.encode(report), next(self.serial)))
        if probe:
            self.send(node, node, lambda machine: machine.confirm(self.now))
        self.wake(node, machine.deadline - self.now + 1e-6)

    def hearing(self, sender, data, number):
        def hear(machine):
            # Sealing drops what a later message has overtaken.
            latest = machine.__dict__.setdefault("latest", {})
            if number > latest.get(sender, -1):
                latest[sender] = number
                machine.hear(sender, reports.decode(data), self.now)

        return hear

    def send(self, sender, receiver, handle):
        if not self.unplugged & {sender, receiver} and self.chance.random() >= self.loss:
            self.at(self.chance.uniform(0.0001, self.delay), self.deliver, receiver, handle)

    def every_second(self):
        for node, machine in self.machines.items():
            self.tell_health(node)
            if self.copies:
                self.deliver(node, lambda each: each.set_copied(product(self.duties, self.gateways)))
            for address, tenure in machine.owned.items() if self.now >= self.paused_until[node] else ():
                for other in set(self.gateways) - {node}:
                    claim = Claim(tenure.epoch, node)
                    self.send(
                        node, other, lambda machine, a=address, c=claim: machine.hear_beacon(a, c, self.now)
                    )
        self.at(1, self.every_second)

    def run(self, seconds):
        end = self.now + seconds
        while self.queue[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            action(*arguments)
        self.now = end
        return self

    def owners(self, address):
        return [node for node, machine in self.machines.items() if address in machine.owned]
