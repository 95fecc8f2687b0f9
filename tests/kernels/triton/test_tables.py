from greenroom.kernels.limits import StepLimits
from greenroom.kernels.step import Chunk
from greenroom.kernels.triton.tables import Tables, table_rows
from tests.kernels.triton.programs import DEVICE

STALE = 99  # In the place of entries that the device has already, and must not be sent again.


def test_a_seat_is_sent_only_its_new_pages_and_its_slots():
    limits = StepLimits(tokens=64, positions=64, seats=2)
    limits.use_group(0, 100)
    limits.use_group(1, 100, "recurrent")
    tables = Tables(limits, 2, DEVICE)
    pages, slots = (tables.of(group).view(-1, tables.row_words) for group in (0, 1))

    def send(*chunks):
        tables.update(chunks, rows := table_rows(chunks))
        return rows

    seated, _ = send(Chunk([0] * 5, 15, [[3, 4], (1, 2)], None, seat=1), Chunk([0], 0, [[8], (7, 7)], None))
    send(Chunk([0], 20, [[STALE, STALE], (2, 2)], None, seat=1, continues=True))
    passing, _ = send(
        Chunk([0], 16, [[10, 11], (9, 9)], None),
        Chunk([0] * 30, 21, [[STALE, STALE, 5, 6], (2, 0)], None, seat=1, continues=True),
    )
    assert (pages[seated].tolist(), slots[seated, :2].tolist()) == ([3, 4, 5, 6], [2, 0])
    assert (pages[passing, :2].tolist(), slots[passing, :2].tolist()) == ([10, 11], [9, 9])
