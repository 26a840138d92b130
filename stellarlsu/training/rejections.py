"""Counting the spectra that training or calibration leaves out, by cause."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

_MAX_EXAMPLES = 3
# The keys are those of a model's ``summary["left_out"]``.
_DESCRIPTIONS = frozendict(
    unreadable="could not be read",
    unmatched="match no row of the labels",
    unlabelled="lack every label",
    unusable="could not be used",
    outside="have labels outside the model's range",
    redundant="are synthetic, with labels that real stars cover",
)


@dataclass
class Rejections:
    """The number of rejected spectra for each cause, with a few examples."""

    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def record(self, cause: str, descriptions: Sequence[object]) -> None:
        """Count one spectrum for each description."""
        if len(descriptions):
            self.counts[cause] += len(descriptions)
            examples = self.examples.setdefault(cause, [])
            examples.extend(map(str, descriptions[: _MAX_EXAMPLES - len(examples)]))

    def merge(self, other: Rejections) -> None:
        """Add the counts and examples of another record."""
        self.counts += other.counts
        for cause, examples in other.examples.items():
            self.examples[cause] = (self.examples.get(cause, []) + examples)[:_MAX_EXAMPLES]


def describe_rejection(cause: str, count: int) -> str:
    """Return a phrase such as "3 lack every label"."""
    return f"{count} {_DESCRIPTIONS[cause]}"


def generate_rejection_warnings(
    counts: Mapping[str, int], examples: Mapping[str, list[str]]
) -> Iterator[str]:
    """Yield a warning for each cause that is a defect of the spectra, and not of the labels."""
    for cause in sorted({"unreadable", "unusable"} & counts.keys()):
        yield f"{counts[cause]} {cause} spectra were left out. {examples[cause][0]}"
