"""The real replica, client and log code under a seeded network, disk and clock."""

from pbftnet.simulation.cluster import Simulation
from pbftnet.simulation.schedule import Run, run_seed
from pbftnet.simulation.workloads import Read, Workload
from pbftnet.simulation.world import Violation

__all__ = ["Read", "Run", "Simulation", "Violation", "Workload", "run_seed"]
