"""Grouping of items by a key."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable


def group_items[T, K: Hashable](items: Iterable[T], get_key: Callable[[T], K]) -> dict[K, list[T]]:
    """Return `items` by key, in their original order."""
    groups = defaultdict(list)
    for item in items:
        groups[get_key(item)].append(item)
    return dict(groups)
