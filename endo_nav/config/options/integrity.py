"""Options of the integrity monitor."""

from pydantic import Field

from endo_nav.config.options.base import StageOptions


class IntegrityOptions(StageOptions):
    alert_limit_mm: float = Field(
        1.25,
        gt=0,
        le=10,
        description="A frame gets no CT pose while its predicted target error exceeds this",
    )
    tip_alert_limit_mm: float = Field(
        1.5, gt=0, le=10, description="The same limit for the predicted error of a tool's tip"
    )
