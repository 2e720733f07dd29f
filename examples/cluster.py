"""One fit over several hosts, each with its own strata in its own file.

Under Slurm, with one task for each node:

    srun --nodes=4 --ntasks-per-node=1 --gpus-per-node=8 python cluster.py FORMULA FILE ...
"""

import os
import sys

import jax

import jclogit

if "SLURM_STEP_ID" in os.environ:
    # JAX finds the other processes from Slurm, but would take only one of this node's GPUs.
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE", 1))
    jax.distributed.initialize(local_device_ids=list(range(gpus)))

formula, *files = sys.argv[1:]
if len(files) != jax.process_count():
    sys.exit(f"Give one file for each of the {jax.process_count()} processes.")
result = jclogit.clogit(formula, files[jax.process_index()], devices="all")
if jax.process_index() == 0:
    print(result.summary())
