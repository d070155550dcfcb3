import pytest
from engines import ALL_SCHEDULES, SCHEDULES

from planish.backends.cpu.targets import TARGETS


@pytest.fixture(params=SCHEDULES, ids=[name for name, target in TARGETS.items() if not target.dots])
def target(request):
    return request.param


@pytest.fixture(params=ALL_SCHEDULES, ids=list(TARGETS))
def any_target(request):
    return request.param
