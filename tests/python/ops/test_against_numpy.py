"""Every function's values and derivatives, computed by the worker, against float64 NumPy."""

import pytest

from ops.cases import CASES

DIFFERENTIABLE = [case for case in CASES if case.differentiable]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_value(case):
    case.check_value()


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
def test_first_and_second_derivatives(case):
    case.check_gradient()
    case.check_second_derivative()
