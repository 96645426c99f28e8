"""The slow start of every run, done once in the server from which the tests' children are forked."""

import gc

import mhc_eval.benchmarks.run  # noqa: F401
import mhc_training.run  # noqa: F401
from mhc_configuration.remote_code.bundling import bundle
from support.small_models import fresh_model, gradients, random_ids

bundle()
gradients(fresh_model(), random_ids())  # Loads the kernels.
gc.freeze()  # Trainer collects garbage, which would go through all that was imported.
