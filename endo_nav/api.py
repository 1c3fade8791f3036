"""The names that programs may rely on. Everything else in the package can change."""

from endo_nav.config.settings import Settings, read_settings
from endo_nav.evaluation.comparison import compare_run
from endo_nav.pipeline.navigator import Navigator
from endo_nav.pipeline.offline import run
from endo_nav.pipeline.offline_registration import register_run
from endo_nav.pipeline.output_writer import OutputWriter
from endo_nav.pipeline.registration_check import check_run
from endo_nav.pipeline.results import NavigationResult, RunResult
from endo_nav.registration.result import Registration, RegistrationState, Verdict
from endo_nav.runtime.errors import EndoNavError, InputError, NoResultError
from endo_nav.runtime.workers import FixedDelayScheduler, RealTimeScheduler
from endo_nav.tracking.estimate import Estimate, State

__all__ = [
    "EndoNavError",
    "Estimate",
    "FixedDelayScheduler",
    "InputError",
    "NavigationResult",
    "Navigator",
    "NoResultError",
    "OutputWriter",
    "RealTimeScheduler",
    "Registration",
    "RegistrationState",
    "RunResult",
    "Settings",
    "State",
    "Verdict",
    "check_run",
    "compare_run",
    "read_settings",
    "register_run",
    "run",
]
