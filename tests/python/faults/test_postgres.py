"""A little of the kill run on PostgreSQL."""

from contextlib import closing

import pytest

from faults import postgres
from faults.kills import Killer
from faults.workload import SHORT_RUN_RATE


@pytest.mark.brokers
def test_three_servers_keep_their_promises_through_a_kill_and_a_failover(tmp_path, stack):
    with closing(postgres.SqlWorkload(tmp_path, postgres.Database(stack), seed=5, rate=SHORT_RUN_RATE)) as load:
        load.start()
        Killer(load).kill()
        load.progress()
        load.database.fail_over()
        load.progress(5)
        assert load.drain().violations() == []
