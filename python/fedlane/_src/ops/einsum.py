"""Einstein summation, as a sequence of products of two."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fedlane._src.ops import reductions
from fedlane._src.ops.arguments import listed
from fedlane._src.ops.primitives import TensorLike, promote, tensor, transposed
from fedlane._src.ops.products import contract
from fedlane._src.ops.shapes import diagonal, squeeze
from fedlane._src.tracing.evaluate import operation
from fedlane._src.tracing.tensor import Tensor
from fedlane.errors import ModelError

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Term(NamedTuple):
    tensor: Tensor
    # One for each axis. Those under an ellipsis are "-1", "-2" and so on, from the right.
    labels: list[str]


@operation
def einsum(subscripts: str, *operands: TensorLike, optimize: bool | str = True) -> Tensor:
    """NumPy's `einsum`, with `...`, implicit output and repeated labels.

    Operands are multiplied in pairs: the smallest result first, or from left to right if
    `optimize` is False.
    """
    if not isinstance(subscripts, str):
        raise ModelError("subscripts must be a string such as 'ij,jk->ik'")
    terms, output = _parse(subscripts, promote(*operands))
    sizes = _label_sizes(subscripts, terms)
    terms = [_without_broadcast_axes(_with_distinct_labels(term), sizes) for term in terms]

    def needed_after(*used: int) -> set[str]:
        return set(output).union(*[term.labels for i, term in enumerate(terms) if i not in used])

    def result_size(pair: tuple[int, int]) -> int:
        labels = {label for i in pair for label in terms[i].labels} & needed_after(*pair)
        return math.prod([sizes[label] for label in labels])

    terms = [_summed(term, needed_after(i)) for i, term in enumerate(terms)]
    while len(terms) > 1:
        pairs = itertools.combinations(range(len(terms)), 2)
        i, j = min(pairs, key=result_size) if optimize else (0, 1)
        terms[i] = _product(terms[i], terms[j], needed_after(i, j))
        del terms[j]
    result, labels = terms[0]
    return transposed(result, [labels.index(label) for label in output])


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[_Term], list[str]]:
    inputs, arrow, output_text = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ModelError(f"{subscripts!r} names {len(texts)} operands, but got {len(operands)}")
    terms = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(text, x.ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise ModelError(f"{text!r} in {subscripts!r} does not fit shape {x.shape}")
        terms.append(_Term(x, labels))
    used = [label for term in terms for label in term.labels]
    unnamed = {label for label in used if not label.isalpha()}
    if not arrow:
        output_text = "..." + "".join(sorted(c for c in used if c.isalpha() and used.count(c) == 1))
    output = _labels(output_text, len(unnamed))
    if len(set(output)) < len(output) or not set(output) <= set(used):
        raise ModelError(f"the output of {subscripts!r} repeats a label, or has one of its own")
    if not unnamed <= set(output):
        raise ModelError(f"the output of {subscripts!r} needs ... for the axes without labels")
    return terms, output


def _labels(text: str, unnamed_count: int) -> list[str]:
    match = _TERM.fullmatch(text)
    if match is None:
        raise ModelError(f"{text!r} may hold only letters and one ...")
    before, ellipsis, after = match.groups()
    return [*before, *map(str, range(-unnamed_count if ellipsis else 0, 0)), *after]


def _label_sizes(subscripts: str, terms: Sequence[_Term]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.get(label, 1) == 1:
                sizes[label] = size
            if size not in (1, sizes[label]) or size != x.shape[labels.index(label)]:
                raise ModelError(
                    f"shapes {listed([term.tensor.shape for term in terms])} disagree on the size "
                    f"of {label if label.isalpha() else '...'!r} in {subscripts!r}"
                )
    return sizes


def _with_distinct_labels(term: _Term) -> _Term:
    x, labels = term
    for i, j in itertools.combinations(range(x.ndim), 2):
        if labels[i] == labels[j]:
            others = [label for k, label in enumerate(labels) if k not in (i, j)]
            return _with_distinct_labels(_Term(diagonal(x, 0, i, j), [*others, labels[i]]))
    return term


def _without_broadcast_axes(term: _Term, sizes: dict[str, int]) -> _Term:
    x, labels = term
    axes = [i for i, label in enumerate(labels) if x.shape[i] != sizes[label]]
    return _Term(squeeze(x, axes), [label for i, label in enumerate(labels) if i not in axes])


def _summed(term: _Term, needed: Collection[str]) -> _Term:
    x, labels = term
    axes = [i for i, label in enumerate(labels) if label not in needed]
    total = tensor(reductions.sum(x, axes), x.dtype) if axes else x
    return _Term(total, [label for label in labels if label in needed])


def _product(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch = [label for label in shared if label in needed]
    summed = [label for label in shared if label not in needed]
    axes = [[t.labels.index(label) for label in group] for group in (summed, batch) for t in (a, b)]
    free = [label for label in a.labels + b.labels if label not in shared]
    return _Term(contract(a.tensor, b.tensor, *axes), batch + free)
