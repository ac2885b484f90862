"""What the fork server of `launching.py` imports once for all jobs."""

import functools
import gc
import importlib
import os

import cpuinfo

os.environ |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "TRANSFORMERS_VERBOSITY": "error"}

importlib.import_module("easy_context.engine.singletons").import_deepspeed()
# peft would import it later, and under a simulated GPU it would then look for CUDA's own functions.
importlib.import_module("easy_context.weights.nf4").bitsandbytes()
for name in (
    "easy_context.training.stages",
    "easy_context.commands.train",
    "easy_context.api",
    "easy_context.cli",
    "pytest",
    "tests.reference",
    "tests.tiny",
    "deepspeed.module_inject.auto_ep_layer",
    "deepspeed.module_inject.auto_tp",
    "deepspeed.moe.layer",
    "torch.utils.cpp_extension",
    "datasets",
    "peft",
    "transformers.models.llama.modeling_llama",
    "deepspeed.runtime.zero.muon.muon_optimizer",  # every engine imports it, and with it torch's compiler
):
    importlib.import_module(name)
# Each of these fills a cache of its library, which would cost every job about a second.
importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
importlib.import_module("easy_context.publish.charts").draw_curves(
    {"loss": {"loss": [(1, 1)]}}, [("", 1)], []
)
# DeepSpeed asks twice in each job, and each answer takes a new Python and a second's sleep.
cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)
cpuinfo.get_cpu_info()
gc.freeze()  # or each job's collector would walk, and so copy, all that was imported
