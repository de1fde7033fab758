import numpy as np

from jquant.pipelines.batching import batches


def test_every_item_is_padded_into_one_batch_of_few_shapes():
    items = [np.full(length, length) for length in np.random.default_rng(0).integers(1, 513, 1001)]
    seen, shapes, positions = [], set(), 0
    for batch in batches([len(item) for item in items], 32, "cpu"):
        padded, mask = batch.pad(items), batch.mask(items)
        assert len(padded) <= 32 and mask.any(1).all() and not padded[~mask].any()
        for row, index in enumerate(batch.indices):
            np.testing.assert_array_equal(padded[row, mask[row]], items[index])
        seen += batch.indices
        shapes.add(padded.shape)
        positions += padded.size
    assert sorted(seen) == list(range(len(items)))
    assert len(shapes) <= 11
    assert positions < 1.3 * sum(map(len, items))


def test_an_item_beyond_the_token_budget_runs_alone():
    assert [batch.indices for batch in batches([3, 9000, 5], 7, "cpu")] == [[1], [2, 0]]
