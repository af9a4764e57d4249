"""The soak is too long for CI. These keep its stories playable and its verdict able to fail."""

import soak
from harness.churn import STORIES, run_job
from harness.musterd import Musterd


def test_every_story_plays_and_leaves_nothing(io):
    with Musterd(*soak.FLAGS, io=io) as server:
        soak.fill_buffer_rings(server)
        for number in range(3 * len(STORIES)):
            run_job(server, number)
        assert soak.sample_at_rest(server, 0).descriptors > 0


def test_the_verdict_fails_a_leak_and_a_run_that_is_too_short():
    def run(bytes_per_job=0, jobs_per_descriptor=10**9, jobs=13_000):
        return soak.faults(
            soak.Sample(done, (8 << 20) + done * bytes_per_job, 20 + done // jobs_per_descriptor)
            for done in range(0, jobs, soak.JOBS_PER_SAMPLE)
        )

    assert run() == []
    assert "memory grew" in run(bytes_per_job=100)[0]
    assert "descriptors grew" in run(jobs_per_descriptor=1000)[0]
    assert "too few" in run(jobs=800)[0]
