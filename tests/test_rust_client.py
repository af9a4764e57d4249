"""The Rust client's tour of every operation, which checks each answer itself."""

from harness.processes import binary, run

PASSED = ["blocking: ok", "tokio: ok", "tokio-uring: ok"]


def tour(server):
    return binary("examples/tour"), f"{server.address.host}:{server.address.port}"


def test_the_tour_passes_against_the_stock_server(stock):
    assert stock.run_beside(*tour(stock)).splitlines() == PASSED


def test_the_tour_passes_against_musterd(musterd):
    assert run(*tour(musterd)).splitlines() == PASSED
