import pytest
from engines import SCHEDULES

from planish.backends.cpu.targets import TARGETS


@pytest.fixture(params=SCHEDULES, ids=list(TARGETS))
def target(request):
    return request.param
