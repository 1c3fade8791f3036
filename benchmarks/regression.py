"""Check that a change leaves the outputs of `run` and `track-tools` unchanged, bit for bit.

    python benchmarks/regression.py record BEFORE [DATA_SET ...]
    (change the code)
    python benchmarks/regression.py record AFTER [DATA_SET ...]
    python benchmarks/regression.py compare BEFORE AFTER

Record both on one machine: compiled kernels round differently on different processors.
`compare` exits with 1 if a trajectory, mesh or predicted error differs or is on one side only.
"""

import argparse
import filecmp
import sys
from pathlib import Path

from common import DATA_DIRECTORY, get_input_arguments, run_cli

# Summaries, reports and logs contain timings.
COMPARED_SUFFIXES = (".tum", ".ply", ".txt")
# Each endoscope data set, and the data set that holds its CT.
SCOPE_DATA_SETS = {
    "sinus": None,
    "colon": None,
    "nasal": None,
    "static": None,
    "resection": None,
    "rgbd": None,
    "phantom": "phantom",
    "occluded": "phantom",
    "instrument": "instrument",
}
DATA_SETS = (*SCOPE_DATA_SETS, "rig", "object")


def get_command(data_set: str) -> list[object]:
    """Return the arguments of endo-nav for data_set, without --out."""
    directory = DATA_DIRECTORY / data_set
    if data_set not in SCOPE_DATA_SETS:
        command: list[object] = ["track-tools", directory / "rig.yaml"]
        if (directory / "first_pose.tum").exists():
            command += ["--first-pose", directory / "first_pose.tum"]
        return command
    command = ["run", *get_input_arguments(directory)]
    if ct_data_set := SCOPE_DATA_SETS[data_set]:
        command += ["--ct", DATA_DIRECTORY / ct_data_set / "ct.nrrd"]
    return command


def list_compared_files(directory: Path) -> set[Path]:
    """Return the relative paths of the outputs, without those of archived earlier runs."""
    paths = (path.relative_to(directory) for path in directory.rglob("*"))
    return {
        path for path in paths if path.suffix in COMPARED_SUFFIXES and "earlier" not in path.parts
    }


def compare_outputs(before: Path, after: Path) -> bool:
    """Print each difference, and return whether there are files and all are identical."""
    before_paths = list_compared_files(before)
    after_paths = list_compared_files(after)
    paths = sorted(before_paths | after_paths)
    identical_count = 0
    for path in paths:
        if path not in before_paths or path not in after_paths:
            print(f"only in {before if path in before_paths else after}: {path}")
        elif filecmp.cmp(before / path, after / path, shallow=False):
            identical_count += 1
        else:
            print(f"differs: {path}")
    print(f"{identical_count} of {len(paths)} files are identical")
    return 0 < identical_count == len(paths)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    record_parser = commands.add_parser("record")
    record_parser.add_argument("directory", type=Path)
    record_parser.add_argument("data_sets", nargs="*", metavar="DATA_SET", help=" ".join(DATA_SETS))
    compare_parser = commands.add_parser("compare")
    compare_parser.add_argument("before", type=Path)
    compare_parser.add_argument("after", type=Path)
    arguments = parser.parse_args()
    if arguments.command == "compare":
        sys.exit(0 if compare_outputs(arguments.before, arguments.after) else 1)
    if unknown_names := [name for name in arguments.data_sets if name not in DATA_SETS]:
        parser.error(f"unknown data set '{unknown_names[0]}': choose from {', '.join(DATA_SETS)}")
    for data_set in arguments.data_sets or DATA_SETS:
        run_cli(*get_command(data_set), "--out", arguments.directory / data_set)
        print(f"recorded {data_set}", flush=True)


if __name__ == "__main__":
    main()
