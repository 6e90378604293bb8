"""The base of everything that is stored or sent as JSON or TOML."""

from pydantic import BaseModel, ConfigDict


class Schema(BaseModel):
    """Immutable, closed to unknown keys, with bytes written as hex."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        ser_json_bytes="hex",
        val_json_bytes="hex",
        defer_build=True,
        hide_input_in_errors=True,  # The input may be a key.
    )
