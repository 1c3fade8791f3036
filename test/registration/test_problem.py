import re
from dataclasses import replace

import numpy as np
import pytest

from endo_nav.config.options.registration import RegistrationOptions
from endo_nav.geometry.transforms import transform_points
from endo_nav.registration.problem import RegistrationProblem


def test_residual_and_surface_offset_are_in_millimetres(snapshot, airway, registration):
    problem = RegistrationProblem(airway, snapshot)
    refined = problem.refine_registration(registration.similarity)
    offset_mm = refined.details["surface_offset_mm"]
    points_mm = 1000 * transform_points(refined.similarity, problem.sample_points)
    distances_mm = np.abs(airway.sdf_mm.interpolate_values(points_mm) - offset_mm)
    assert refined.details["residual_mm"] == pytest.approx(np.quantile(distances_mm, 0.7), rel=0.2)

    dilated = replace(airway, sdf_mm=replace(airway.sdf_mm, values=airway.sdf_mm.values + 0.5))
    refined = RegistrationProblem(dilated, snapshot).refine_registration(registration.similarity)
    assert refined.details["swelling_mm"] - offset_mm == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize(
    ("overrides", "state", "pattern"),
    [
        ({"max_residual_mm": 0.01}, "failed", r"residual is 0\.\d\d mm, over the limit of 0.01 mm"),
        (
            {"max_predicted_tre_mm": 0.02},
            "ambiguous",
            r"error is 0\.\d\d mm, over the limit of 0.02",
        ),
        ({"min_viewing_depth_mm": 10, "max_viewing_depth_mm": 10.01}, "failed", "10 to 10.01 mm"),
    ],
)
def test_refusal_names_value_and_limit(snapshot, airway, registration, overrides, state, pattern):
    problem = RegistrationProblem(airway, snapshot, RegistrationOptions(**overrides))
    refused = problem.refine_registration(registration.similarity)
    assert refused.state == state
    assert refused.similarity is None
    assert re.search(pattern, refused.reason)
