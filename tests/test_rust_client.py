"""The Rust client's tour of every operation, which checks its own results."""

import contextlib

from harness.processes import binary
from harness.pytorch_wire import Connection, Op, request


def test_the_tour_passes_against_the_stock_server(stock):
    stock.run_beside(binary("examples/tour"), "{}:{}".format(*stock.address))
    with contextlib.closing(Connection(stock.connect())) as connection:
        assert connection.call(request(Op.GETNUMKEYS)) != bytes(8), "the tour left no key here"
