"""Keeping a batch never touches it, and a replay gets what it held at the time."""

import collections
import dataclasses
import random
import weakref
from collections.abc import Mapping
from types import MappingProxyType, SimpleNamespace

import pytest
import torch

from megatron_logfix.locate.inputs import CannotKeep, Inputs, twin
from megatron_logfix.locate.loader import LoaderTape
from tests.harm.odd import Wrapper

Pair = collections.namedtuple("Pair", "first second")


class AttributeDict(dict):
    __getattr__ = dict.__getitem__  # so that a missing attribute raises KeyError


class Slotted:
    __slots__ = ("first", "second", "never_set")

    def __init__(self, first, second):
        self.first, self.second = first, second


@dataclasses.dataclass(frozen=True)
class Frozen:
    first: object
    second: object


class Rows(list):
    pass


SEQUENCES = [list, tuple, Rows, collections.deque, Pair._make]
MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, Wrapper, AttributeDict]
MAPPINGS.append(lambda items: collections.defaultdict(list, items))
RECORDS = [Slotted, Frozen, SimpleNamespace]


def random_batch(draw, depth):
    if depth == 0 or draw.random() < 0.2:
        value = draw.random()
        encoded = torch.tensor([value], requires_grad=True) * 2
        return draw.choice([None, "text", value, torch.tensor([value]), torch.tensor([7]), encoded])
    parts = {"first": random_batch(draw, depth - 1), "second": random_batch(draw, depth - 1)}
    kind = draw.choice(SEQUENCES + MAPPINGS + RECORDS)
    return kind(parts.values()) if kind in SEQUENCES else kind(parts) if kind in MAPPINGS else kind(**parts)


def children(item):
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, (list, tuple, collections.deque)):
        return list(item)
    return [item.first, item.second] if isinstance(item, tuple(RECORDS)) else []


def everything_in(item):
    return [item, *(part for child in children(item) for part in everything_in(child))]


def picture(item):
    """Types and values, all the way down."""
    if torch.is_tensor(item):
        return item.tolist(), item.requires_grad
    is_leaf = item is None or isinstance(item, (str, float))
    return item if is_leaf else (type(item), [picture(child) for child in children(item)])


def wreck(batch):
    for item in everything_in(batch):
        if hasattr(type(item), "clear"):
            item.clear()
        elif isinstance(item, tuple(RECORDS)):
            object.__setattr__(item, "first", "wrecked")


@pytest.mark.parametrize("seed", range(5))
def test_nested_batches_of_any_type(seed):
    draw = random.Random(seed)
    for _ in range(100):
        batch = random_batch(draw, 3)
        objects, before = everything_in(batch), picture(batch)
        kept = Inputs(2**20).keep(batch)
        first_twin = twin(kept)
        assert picture(first_twin) == before

        wreck(first_twin)
        assert picture(batch) == before
        assert all(now is then for now, then in zip(everything_in(batch), objects))

        wreck(batch)
        assert picture(twin(kept)) == before


def test_the_graph_behind_an_input_is_not_held():
    activation = torch.randn(3, requires_grad=True).exp()
    alive = weakref.ref(activation)
    kept = Inputs(2**20).keep(Wrapper({"x": activation * activation}))
    del activation
    assert alive() is None and twin(kept)["x"].requires_grad


def test_an_object_that_holds_itself_and_a_read_only_mapping():
    node, items = SimpleNamespace(x=torch.ones(1)), {"y": 1}
    node.me = node
    kept = Inputs(2**20).keep([node, MappingProxyType(items)])
    items["y"] = 2
    copy, mapping = twin(kept)
    assert copy is not node and copy.me is copy and mapping["y"] == 1


def test_an_object_that_cleans_up_after_itself_gets_no_twin():
    class Handle:
        def __del__(self):
            pass

    handle = Handle()
    assert twin(Inputs(2**20).keep(handle)) is handle


@pytest.mark.parametrize("source", [iter([1]), torch.Generator(), random.Random(0)])
def test_what_a_replay_would_move_on_is_refused(source):
    with pytest.raises(CannotKeep, match="move on"):
        Inputs(2**20).keep({"source": source})


def test_a_tensor_given_to_every_call_counts_once():
    inputs, shared = Inputs(500), torch.zeros(100)
    assert all(inputs.keep(shared) is shared for _ in range(10))
    with pytest.raises(CannotKeep, match="max_replay_bytes"):
        inputs.keep(shared.clone())


def loader_tape(max_bytes=256 * 2**20):
    return LoaderTape(max_bytes, SimpleNamespace(needs_peers=False, chunk_of=lambda call: 0), None)


@pytest.mark.parametrize("batch", [{"text": torch.ones(2)}, [torch.ones(2)], torch.ones(2), None])
def test_a_batch_in_place_of_an_iterator_is_passed_on_as_it_is(batch):
    tape = loader_tape()
    assert tape.feed(batch, None) is batch and tape.obstacle() is None


def test_a_tapped_iterator_behaves_as_itself():
    iterator = iter(torch.utils.data.DataLoader(range(3)))
    tap = loader_tape().feed(iterator, None)
    tap.epoch = 2
    assert isinstance(tap, type(iterator)) and len(tap) == 3 and iterator.epoch == 2
    assert [int(batch) for batch in tap] == [0, 1, 2]
    plain = loader_tape().feed(iter([1]), None)
    assert plain and not hasattr(plain, "__len__")


def test_a_batch_that_cannot_be_kept_still_reaches_the_loop():
    batch = []
    batch.append(batch)
    tape = loader_tape()
    assert next(tape.feed(iter([batch]), None)) is batch
    assert "keeping it failed with RecursionError" in tape.obstacle()


def causal_mask(length, document_starts=()):
    """As NVIDIA's data set makes it: True where a token may not look."""
    mask = torch.ones(1, 1, length, length, dtype=torch.bool).triu_(1)
    for start in document_starts:
        mask[..., start:, :start] = True
    return mask


def test_nvidias_default_batches_at_length_8192_fit_the_default_cap():
    tape, mask = loader_tape(), causal_mask(8192)
    for _ in range(128):  # each view stands for a mask of its own
        batch = {"tokens": torch.zeros(1, 8192, dtype=torch.long), "attention_mask": mask[:]}
        next(tape.feed(iter([batch]), None))
    assert tape.obstacle() is None
    assert torch.equal(twin(tape.batches()[127][0])["attention_mask"], mask)


@pytest.mark.parametrize("inverted", [False, True])
def test_masks_with_breaks_between_documents_are_rebuilt_and_not_held(inverted):
    mask = torch.cat([causal_mask(512, [1, 100, 511]), causal_mask(512, [300])]) ^ inverted
    inputs, given = Inputs(2**16), mask.clone()
    kept, alive = inputs.keep(given), weakref.ref(given)
    del given
    assert alive() is None and inputs.masks_can_be_rebuilt() and torch.equal(twin(kept), mask)


@pytest.mark.parametrize("kind", ["prefix", "window", "padding"])
def test_a_large_mask_of_another_kind_is_not_guessed_at(kind):
    mask = causal_mask(512)
    if kind == "prefix":
        mask[..., :50] = False
    elif kind == "window":
        mask |= torch.ones_like(mask).tril(-64)
    else:
        mask[..., 500:] = True
    tape = loader_tape(2**16)
    next(tape.feed(iter([mask]), None))
    assert "not causal" in tape.obstacle()
