"""Seeded faults on real processes. `python -m tests.faults 500 [SEED [JOB...]]` runs that many.

Workers feed one job through a proxy in front of each server. When a call of a named phase comes by,
the proxy does the next fault planned for that phase. Whatever it kills, it starts again with the
same command. Every count must then be exact, and every answer match one in float64.
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # a process that is forked after OpenMP has started would hang
