"""Everything that the server and a client say to each other, besides ciphertext."""

from typing import Annotated, Literal

from pydantic import Field

from fedcip_common.config.schedule import MAX_SHARE
from fedcip_common.config.steering import RoundConfig
from fedcip_common.ledger.records import Amended, ClientFault
from fedcip_common.schema import Schema

Count = Annotated[int, Field(ge=0, le=10**12)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Figures = Annotated[dict[str, Annotated[float, Field(gt=-1e100, lt=1e100)]], Field(max_length=32)]
Digest = Annotated[bytes, Field(min_length=32, max_length=32)]


class Request(Schema):
    """The server signs it, since Flower would carry a message from one node to another too."""

    nonce: bytes
    """A reply repeats it under the client's signature, so no reply serves twice."""


class JoinRequest(Request):
    pass


class Farewell(Request):
    """The run is over."""

    bookmark: str
    """So that it cannot be shown again to a member with whom the run has since gone on."""


class ModelRequest(Request):
    """Comes with a delivery."""

    client: str
    """The recipient. No other member takes it."""
    key_id: bytes
    digest: Digest
    size: Count
    """Of the delivery, in bytes."""
    standing: tuple[int, ...]
    """The numbers of the marks that stand in the recipient's region."""
    bookmark: str
    """Of the ledger with this delivery in it, signed by itself so that the member can show it later."""
    amendment: Amended | None = None
    """The one in force."""
    config: RoundConfig = Field(default_factory=dict)


class TrainRequest(ModelRequest):
    round: int = Field(ge=1)
    share: float = Field(gt=0, le=MAX_SHARE)


class FinalRequest(ModelRequest):
    pass


class Assessment(Schema):
    """Of the model that the client received."""

    tested: Count
    metrics: Figures
    wmdacc: Fraction | None
    """Of the newest mark in the client's own region."""


class Joining(Schema):
    kind: Literal["joining"] = "joining"
    samples: Count = Field(ge=1)
    triggers: Digest | None = None


class Upload(Schema):
    """Comes with an encrypted update."""

    kind: Literal["upload"] = "upload"
    key_id: bytes
    digest: Digest
    levels: tuple[int, ...]
    lingering: tuple[int, ...]
    """The standing marks that this upload may leave readable."""
    assessment: Assessment
    training: Figures


class Confirmation(Schema):
    kind: Literal["confirmation"] = "confirmation"
    assessment: Assessment


class Failure(Schema):
    kind: Literal["failure"] = "failure"
    code: ClientFault


Answer = Annotated[Joining | Upload | Confirmation | Failure, Field(discriminator="kind")]


class Reply(Schema):
    client: str
    nonce: bytes
    answer: Answer
    bookmark: str | None = None
    """On joining, the newest that the member has been sent."""
