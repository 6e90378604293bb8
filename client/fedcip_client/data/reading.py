"""What must be known to read a data set: the owner's settings, or a member's and the federation's terms."""

from dataclasses import dataclass
from typing import Self

from fedcip_common.config.models import Column, Sources
from fedcip_common.config.steering import Objective
from fedcip_common.kit.preparation import Preparation
from fedcip_common.kit.terms import Terms


@dataclass(frozen=True)
class Reading:
    size: tuple[int, int] | None = None
    """The height and width to which images are scaled and cropped."""
    seed: int | None = 0
    """Of the held-out samples. None holds out every tenth, as the first kits do."""
    model: str = ""
    objective: Objective | None = None
    """None if it is for the data to show."""
    labels: tuple[str, ...] = ()
    """The classes, if they are known."""
    label_column: Column | None = None
    text_column: Column | None = None
    encoding: str | None = None
    decimal: str | None = None
    preparation: Preparation | None = None
    """Without one, it is worked out from a table and from the settings below."""
    ignore_columns: tuple[Column, ...] = ()
    category_columns: tuple[Column, ...] = ()
    number_columns: tuple[Column, ...] = ()
    scale: bool = True

    @classmethod
    def of(cls, terms: Terms, preparation: Preparation | None, own: Sources) -> Self:
        shape = terms.sample_shape
        return cls(
            (shape[1], shape[2]) if len(shape) == 3 else None,
            None if terms.format == "fedcip-terms/1" else terms.federation.seed,
            terms.model,
            terms.objective,
            terms.labels,
            own.label_column,
            own.text_column,
            own.encoding,
            own.decimal,
            preparation,
        )
