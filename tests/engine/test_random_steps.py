"""Steps composed at random, each against a plain loop. `python -m tests.engine.random_steps` runs more of them."""

import pytest

from tests.engine.random_steps import judge
from tests.support import slow


@pytest.mark.parametrize("seed", [*range(10), *map(slow, range(10, 100))])
def test_a_split_makes_the_update_of_a_plain_loop(seed):
    result = judge(seed)
    assert result.outcome == "exact", str(result)
