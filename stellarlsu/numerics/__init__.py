"""Numerical routines on plain arrays that more than one package uses."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
