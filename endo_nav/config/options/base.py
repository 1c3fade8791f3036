"""The base class of every stage's options."""

from pydantic import BaseModel, ConfigDict


class StageOptions(BaseModel):
    """Each field has its unit in its name, bounds and a description."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
