import os

import psutil
import pytest

from baton.cli.part import AWAITED_LIMIT_S, FROZEN_LIMIT_S, STEADY_AFTER_S, Part
from tests.running import is_gone, wait_until


def test_back_off_doubles_up_to_a_limit_and_starts_again_after_steady_service():
    part, delays = Part("decode", ["true"], os.environ), []
    for served in [False] * 8 + [True]:
        part.start()
        part.observe(-STEADY_AFTER_S, is_member=True, is_ready=served)
        wait_until(part.has_exited)
        assert part.bury(0) == "decode exited with status 0"
        delays.append(part.restart_at)
    assert delays == [0.5, 1, 2, 4, 8, 16, 30, 30, 0.5]


@pytest.mark.parametrize("was_member", [True, False], ids=["lost its lease", "stopped before it joined"])
def test_a_part_that_stays_frozen_is_killed_with_its_children(was_member):
    part = Part("decode", ["sh", "-c", "sleep 300 & wait"], os.environ)
    part.start()
    process = psutil.Process(part.pid)
    (child,) = wait_until(process.children)
    part.observe(0, is_member=was_member, is_ready=False)
    if not was_member:
        process.suspend()
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    for now in (100, 99 + FROZEN_LIMIT_S):
        part.observe(now, is_member=False, is_ready=False)
    assert not part.has_exited()
    part.observe(100 + FROZEN_LIMIT_S, is_member=False, is_ready=False)
    wait_until(lambda: part.has_exited() and is_gone(child), 10)
    assert "signal 9" in part.bury(0)


def test_a_stopped_part_that_requests_wait_for_is_replaced_sooner():
    part = Part("decode", ["sleep", "300"], os.environ)
    part.start()
    process = psutil.Process(part.pid)
    process.suspend()
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
    for now in (0, AWAITED_LIMIT_S):
        part.observe(now, is_member=False, is_ready=False)
    assert not part.has_exited()
    part.observe(AWAITED_LIMIT_S, is_member=False, is_ready=False, is_awaited=True)
    wait_until(part.has_exited, 10)
    assert "signal 9" in part.bury(0)
