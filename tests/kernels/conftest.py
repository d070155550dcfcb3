import pytest
from engines import ALL_SCHEDULES, SCHEDULES

from planish.backends.cpu.targets import TARGETS


@pytest.fixture(params=SCHEDULES.values(), ids=list(SCHEDULES))
def target(request):
    return request.param


@pytest.fixture(params=ALL_SCHEDULES, ids=list(TARGETS))
def any_target(request):
    return request.param
