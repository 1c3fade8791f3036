import subprocess
import sys

# Adds a module during each of Open3D's two loops over sys.modules, as another thread would.
SCRIPT = """
import sys
import numpy as np
from endo_nav.geometry.mesh import Mesh
from endo_nav.geometry.surface_query import SurfaceQuery

def add_module(frame, event, _argument):
    if event == "c_call" and frame.f_code.co_name == "_insert_pybind_names":
        sys.modules.setdefault(f"added_{frame.f_back.f_lineno}", sys)

sys.setprofile(add_module)
query = SurfaceQuery(Mesh(np.eye(3), np.array([[0, 1, 2]])))
sys.setprofile(None)
print(query.compute_distances(np.array([[2.0, 0, 0]]))[0])
"""


def test_open3d_loads_while_other_modules_are_imported():
    assert float(subprocess.check_output([sys.executable, "-c", SCRIPT])) == 1
