"""Run the CPU benchmarks in sequence. It takes about three hours, one of them `graph.py hour`."""

from common import run_script

if __name__ == "__main__":
    for script in ("speed.py", "recorded.py", "tools.py", "simulated.py", "integrity.py"):
        run_script(script)
    run_script("instrument.py")
    run_script("display.py")
    run_script("orb_slam3.py")
    run_script("graph.py", "player", "overload", "tips", "hosts", "hour")  # speed.py runs the rest.
