"""Seeded random scripts on which Muster and the stock server must agree.

A small model of the store says who parks and who is released, and vetoes each request that would
meet a difference listed in docs/protocols/pytorch.md. It never predicts the contents of a reply.
"""

import collections
import random
import re
from dataclasses import dataclass

from harness.pytorch_wire import CANCEL_WAIT, VALIDATE, Op, request
from harness.replay import Close, Send

CONNECTIONS = 6
# Few, so that requests collide. The longest is the most that the stock server takes.
KEYS = [b"", b"/a", b"//a", b"/a/", b"/b", b"/c", b"/\x00\xff", b"/queue", b"/" + b"k" * 8191]
I64 = range(-(2**63), 2**63)
NUMBER_LIKE = [
    *[b"0", b"1", b"-5", b"+5", b" \t\n\v\f\r5", b"5 ", b"5\x006", b"010", b"12abc", b"1.9"],
    *[b"0x10", b"-0", b"0" * 30 + b"7", b"", b"abc", b"+ 5", b"--1", b"-"],
    *[b"%d" % edge for edge in (I64[0] - 1, I64[0], I64[-1], I64[-1] + 1)],
]
WEIGHTS = {op: 2 for op in Op} | {Op.VALIDATE: 0, Op.WAIT: 8, Op.DELETE_KEY: 12, Op.BARRIER: 5}
WEIGHTS[Op.QUEUE_POP] = 6


@dataclass
class Parked:
    missing: set[bytes]
    key_count: int
    barrier: bool = False


class Model:
    def __init__(self):
        self.values = {}
        self.queue_lengths = collections.Counter()
        # By connection, oldest first.
        self.parked = {}
        self.released = []
        self.released_by_push = []

    def present(self, key):
        return key in self.values or self.queue_lengths[key] > 0

    def number(self, key):
        """The key as a counter, or None if it holds something else."""
        digits = re.match(rb"\s*[+-]?\d+", self.values.get(key, b"0"))
        return int(digits[0]) if digits and int(digits[0]) in I64 else None

    def waiters(self, key):
        return {who: wait for who, wait in self.parked.items() if key in wait.missing}

    def swaps(self, key, expected):
        return self.values.get(key, b"") == expected

    def can_add(self, key, delta):
        return self.number(key) is not None and self.number(key) + delta in I64

    def can_write(self, who, key):
        # Stock lets a write release a barrier. And a connection that releases itself has no
        # promise of where the release falls among its other replies.
        waiters = self.waiters(key)
        return who not in waiters and not any(wait.barrier for wait in waiters.values())

    def allows(self, who, candidate):
        match candidate.op, *candidate.fields:
            case Op.SET | Op.APPEND, key, _:
                return self.can_write(who, key)
            case Op.MULTI_SET, pairs:
                return all(self.can_write(who, key) for key, _ in pairs)
            case Op.ADD, key, delta:
                return self.can_write(who, key) and self.can_add(key, delta)
            case Op.COMPARE_SET, key, expected, _:
                # Stock releases waiters even when the comparison fails.
                swaps = self.swaps(key, expected)
                return self.can_write(who, key) if swaps else not self.waiters(key)
            case Op.QUEUE_PUSH, key, _:
                # Stock keeps a waiter registered after a push, so a second push would count
                # towards its other keys, or be spent on a waiter that has already gone.
                single = all(wait.key_count == 1 for wait in self.waiters(key).values())
                return self.can_write(who, key) and single
            case Op.WAIT, keys:
                # Stock forgets that a queue is present when another key is missing.
                queued = any(self.present(key) and key not in self.values for key in keys)
                return who not in self.parked and (all(map(self.present, keys)) or not queued)
            case Op.BARRIER, key, _:
                return who not in self.parked and self.can_add(key, 1)
            case (Op.CANCEL_WAIT,):
                # Stock keeps a cancelled arrival.
                return not (who in self.parked and self.parked[who].barrier)
        return True

    def apply(self, who, accepted):
        match accepted.op, *accepted.fields:
            case Op.SET, key, value:
                self.write(key, value)
            case Op.APPEND, key, value:
                self.write(key, self.values.get(key, b"") + value)
            case Op.MULTI_SET, pairs:
                for key, value in pairs:
                    self.write(key, value)
            case Op.ADD, key, delta:
                self.write(key, b"%d" % (self.number(key) + delta))
            case Op.COMPARE_SET, key, expected, desired if self.swaps(key, expected):
                self.write(key, desired)
            case Op.DELETE_KEY, key:
                self.values.pop(key, None)
            case Op.QUEUE_PUSH, key, _:
                self.queue_lengths[key] += 1
                for oldest in list(self.waiters(key))[:1]:
                    self.release(oldest)
                    self.released_by_push.append(oldest)
            case Op.QUEUE_POP, key if self.queue_lengths[key]:
                self.queue_lengths[key] -= 1
            case Op.WAIT, keys if missing := {key for key in keys if not self.present(key)}:
                self.parked[who] = Parked(missing, len(keys))
            case Op.BARRIER, key, world_size:
                arrivals = self.number(key) + 1
                if arrivals >= world_size:
                    self.write(key, b"%d" % arrivals)
                else:
                    self.values[key] = b"%d" % arrivals
                    self.parked[who] = Parked({key}, 1, barrier=True)
            case (Op.CANCEL_WAIT,):
                self.parked.pop(who, None)

    def write(self, key, value):
        self.values[key] = value
        for who, wait in self.waiters(key).items():
            wait.missing.remove(key)
            if not wait.missing:
                self.release(who)

    def release(self, who):
        del self.parked[who]
        self.released.append(who)


class Generator:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.model = Model()

    def key(self):
        awaited = sorted({key for wait in self.model.parked.values() for key in wait.missing})
        return self.random.choice(awaited if awaited and self.random.random() < 0.3 else KEYS)

    def keys(self):
        return [self.key() for _ in range(self.random.choice([0, 1, 1, 1, 2, 3, 6]))]

    def value(self):
        if self.random.random() < 0.6:
            return self.random.choice(NUMBER_LIKE)
        # The larger ones span several of either server's receive buffers.
        [size_max] = self.random.choices([16, 5000, 100_000], [30, 5, 1])
        return self.random.randbytes(self.random.randrange(size_max))

    def fields(self, op):
        key = self.key()
        match op:
            case Op.SET | Op.APPEND | Op.QUEUE_PUSH:
                return key, self.value()
            case Op.COMPARE_SET:
                expected = self.random.choice([self.model.values.get(key, b""), b"", self.value()])
                return key, expected, self.value()
            case Op.GET | Op.DELETE_KEY | Op.QUEUE_POP | Op.QUEUE_LEN:
                return (key,)
            case Op.ADD:
                return key, self.random.choice([0, 1, 1, -1, 1000, I64[0], I64[-1]])
            case Op.CHECK | Op.WAIT | Op.MULTI_GET:
                return (self.keys(),)
            case Op.MULTI_SET:
                return ([(key, self.value()) for key in self.keys()],)
            case Op.PING:
                return (self.random.getrandbits(32),)
            case Op.BARRIER:
                return key, self.random.choice([-1, 0, 1, 2, 2, 3, 3, 4])
        return ()

    def request(self, who):
        while True:
            [op] = self.random.choices(list(WEIGHTS), list(WEIGHTS.values()))
            candidate = request(op, *self.fields(op))
            if self.model.allows(who, candidate):
                return candidate

    def burst(self, who):
        model = self.model
        requests, parks = [], False
        for _ in range(self.random.randint(1, 4)):
            requests.append(self.request(who))
            model.apply(who, requests[-1])
            parks = requests[-1].op in (Op.WAIT, Op.BARRIER) and who in model.parked
            if parks or model.released_by_push:
                break
        size = sum(len(each.encode()) for each in requests)
        cut_count = min(self.random.choice([0, 0, 1, 2, 8]), size - 1)
        cuts = sorted(self.random.sample(range(1, size), cut_count))
        yield Send(who, requests, parks, tuple(model.released), tuple(cuts))
        # A cancel clears the registration that stock leaves behind after a push.
        yield from (Send(stale, [CANCEL_WAIT]) for stale in model.released_by_push)
        model.released, model.released_by_push = [], []

    def close(self, who):
        self.model.parked.pop(who, None)
        offences = [None, VALIDATE]
        if self.model.number(key := self.key()) is None:
            offences += [request(Op.ADD, key, 1), request(Op.BARRIER, key, 2)]
        return Close(who, self.random.choice(offences))

    def read_everything(self):
        requests = [request(Op.LIST_KEYS), request(Op.MULTI_GET, KEYS)]
        for key in KEYS:
            requests += [request(Op.QUEUE_POP, key)] * (self.model.queue_lengths[key] + 1)
        return Send(0, requests)


def random_script(seed, steps):
    generator = Generator(seed)
    script = []
    while len(script) < steps:
        who = generator.random.randrange(CONNECTIONS)
        if generator.random.random() < 0.03:
            script.append(generator.close(who))
        else:
            script.extend(generator.burst(who))
    # Closing brings out any byte that a server sent and should not have.
    return [*script, generator.read_everything(), *map(Close, range(CONNECTIONS))]
