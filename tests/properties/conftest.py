"""Runs each property test on 100,000 inputs: pytest tests/properties --hypothesis-profile fuzz

FUZZ_INPUTS sets another count.
"""

import os
import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, currently_in_test_context, settings
from hypothesis.control import current_build_context

INPUT_TIMEOUT_SECONDS = 5
TEST_TIMEOUT_SECONDS = 3600

settings.register_profile(
    "fuzz",
    derandomize=False,
    deadline=None,
    database=None,
    max_examples=int(os.environ.get("FUZZ_INPUTS", "100000")),
    print_blob=True,
    suppress_health_check=[HealthCheck.too_slow],
)


def is_fuzz_run(config):
    return config.getoption("--hypothesis-profile") == "fuzz"


def pytest_collection_modifyitems(config, items):
    for item in items:
        if is_fuzz_run(config) and Path(__file__).parent in item.path.parents:
            # A signal handler cannot interrupt native code, so a thread ends a run that hangs there.
            item.add_marker(pytest.mark.timeout(TEST_TIMEOUT_SECONDS, method="thread"))


@pytest.fixture(autouse=True)
def detect_hang(request):
    """Fail an input that is still running at two consecutive alarms, so that Hypothesis reports it."""
    if not is_fuzz_run(request.config):
        yield
        return
    previous_context = None

    def check_progress(*_):
        nonlocal previous_context
        context = current_build_context() if currently_in_test_context() else None
        if context is not None and context is previous_context:
            pytest.fail(f"One input ran for over {INPUT_TIMEOUT_SECONDS} s.")
        previous_context = context

    signal.signal(signal.SIGALRM, check_progress)
    signal.setitimer(signal.ITIMER_REAL, INPUT_TIMEOUT_SECONDS, INPUT_TIMEOUT_SECONDS)
    yield
    signal.setitimer(signal.ITIMER_REAL, 0)
