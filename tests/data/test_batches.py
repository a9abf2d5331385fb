import random

from runner.data.batches import cut


def test_micro_batches_cover_a_batch_once_with_equal_passes_on_all_ranks():
    draw = random.Random(0)
    for _ in range(3000):
        size, ranks, least = draw.randint(1, 70), draw.randint(1, 9), draw.choice([1, 2])
        micro = draw.choice([None, *range(least, 9)])
        of_ranks = [cut(size, rank, ranks, micro, least) for rank in range(ranks)]
        slices = sorted((piece for own in of_ranks for piece in own), key=lambda piece: piece.slot)
        assert len({len(own) for own in of_ranks}) == 1
        assert [i for piece in slices if not piece.padding for i in range(piece.start, piece.stop)] == list(range(size))
        assert not any(piece.padding for piece in of_ranks[0])  # whose buffers are the model's
        most = size if micro is None else micro + (least == micro == 2)
        assert all(min(least, size) <= piece.stop - piece.start <= most and piece.stop <= size for piece in slices)
