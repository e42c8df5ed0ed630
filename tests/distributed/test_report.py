from tests.distributed.layouts import STAGES
from tests.report.runs import events_in, page_of
from tests.support import fit, make_task
from truefit.core.arguments import format_bytes


def test_one_rank_writes_the_journal_and_the_report_has_the_stages(on_ranks, tmp_path):
    on_ranks(STAGES, lambda: fit(make_task(), STAGES, max_steps=1, memory="100GB", run_dir=tmp_path).steps)
    events = events_in(tmp_path)
    assert [event["event"] for event in events] == ["start", "plan", "check", "end"]
    assert events[1]["stage_bytes"] == [8 * (40 + 72), 8 * (72 + 27)]
    parts = ("2 processes on cpu", "211 parameters", "Stage 1", format_bytes(8 * (72 + 27)), "on the fullest device")
    assert all(part in page_of(tmp_path) for part in parts)
