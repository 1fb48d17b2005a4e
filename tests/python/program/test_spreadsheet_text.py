"""A cell that Fedlane writes is never a formula to a spreadsheet."""

import itertools

from fedlane._src.spreadsheet_text import protect, restore


def test_formulas_are_protected_and_restored():
    for cell in "=1+1", "+a", "-1+1", "@x", " =1", "\t1", "\r":
        assert protect(cell) == "'" + cell
    for cell in "", "a=1", "-1", "-0.5e-3", "'tis", "007":
        assert protect(cell) == cell
    for letters in itertools.product(["", "'", "=", "-", "1", " ", "\t"], repeat=4):
        assert restore(protect("".join(letters))) == "".join(letters)
