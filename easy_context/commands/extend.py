"""The `extend` command: writes a recipe for a model, a length and a budget, searches for its RoPE, and runs it."""

import logging
import os
import signal
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from easy_context.commands.plan import stages_text
from easy_context.commands.train import train
from easy_context.config.extending import ADVISORY, Request, SearchConfig
from easy_context.config.gates import BASE
from easy_context.config.resolve import Given
from easy_context.config.settings import all_settings, flag, flatten, without_local
from easy_context.config.stages import Stages, changed, resolve_stages
from easy_context.config.training import TrainConfig
from easy_context.distributed import DistributedContext
from easy_context.errors import UserError, require
from easy_context.extension.rates import has_unscaled_rates, weight_size, with_scaled_rates
from easy_context.extension.recipe import JUDGING, Recipe, Recipes
from easy_context.extension.recipe_file import RecipeFile
from easy_context.extension.search import search_rope
from easy_context.io import run_files
from easy_context.io.console import log
from easy_context.io.working_copy import local_folder, pull_below, push_changes, working_copies
from easy_context.planner.hardware import Cluster, cluster_of, common_device, describe_device
from easy_context.training.estimates import StageEstimate, estimate_stages
from easy_context.training.final_evaluation import verdict_data
from easy_context.training.stages import run_stages


def extend(request: Request) -> int:
    run = request.run
    if "RANK" not in os.environ and not run.dry_run and (count := torch.cuda.device_count()) > 1:
        return _on_each_gpu(request.arguments, count)
    with working_copies(run.data.cache_dir):
        stages = _prepared(request)
    return 0 if run.dry_run else train(stages)


def _on_each_gpu(arguments: tuple[str, ...], count: int) -> int:
    """Returns the processes' own exit code. torchrun would give 1, and bury their message under its report."""
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    words = ["--standalone", f"--nproc-per-node={count}", "-m", "easy_context", *arguments]
    logging.disable(logging.ERROR)
    try:
        torchrun.run(torchrun.parse_args(words))
    except SignalException:  # it has passed the signal on, and waited for the save
        return os.EX_TEMPFAIL
    except ChildFailedError as error:
        codes = [one.exitcode for one in error.failures.values() if one.exitcode != -signal.SIGTERM]
        if min(codes, default=-1) < 0:  # a process that was killed has not said why
            raise
        return max(codes)
    finally:
        logging.disable(logging.NOTSET)
    return 0


def _prepared(request: Request) -> Stages:
    """Returns the recipe's stages, once it is written and, unless this is a dry run, has its rates and its RoPE."""
    run = request.run
    with DistributedContext.join(run.watch.timeout_minutes) as processes:
        processes.require_same(without_local(TrainConfig, flatten(run)) | {"--hours": request.hours})
        device = common_device(processes.gather(describe_device(processes.device, processes.per_host)))
        cluster = Cluster(device, processes.world, processes.per_host)
        cluster = cluster_of(request.hardware) if request.hardware else cluster
        with processes.together():
            found: Any = None
            path = local_folder(run.output_dir) / run_files.RECIPE
            if processes.is_main:
                pull_below(path.parent, [run_files.RUN_RECORD])
                found = _settled_file(request, path, cluster), Given.in_file(path), _has_begun(path)
                push_changes()
        file, content, has_begun = processes.gather(found)[0]
        with processes.together():
            stages = _stages(request, content)
            if processes.is_main and not has_begun:
                log.info(_plan(estimate_stages(stages, cluster, lambda _: "dataset" in request.given)))
    if run.dry_run:
        log.info(
            f"Edit {path} if you like. The same command without --dry-run and its hardware flags runs it."
        )
    elif not has_begun and (file.awaits_search or has_unscaled_rates(file.text)):
        _check_quietly(stages)
        if has_unscaled_rates(file.text):
            stages = _stages(request, _scale_rates(stages, path))
        if file.awaits_search:
            stages = _stages(request, _search(stages, path))
    return stages


def _settled_file(request: Request, path: Path, cluster: Cluster) -> RecipeFile:
    """Keeps the recipe that is there. It is replaced only for other settings, and if no work would be lost."""
    asked, has_data = request.deciding(), "dataset" in request.given or request.run.dry_run
    if path.exists():
        Given.in_file(path)
        file = RecipeFile.read(path)
        before = {
            name: one for name, one in (file.asked or {}).items() if name != "hardware" or name in asked
        }
        if file.is_edited or _has_begun(path):
            before = before if file.asked else asked
            for name in (name for name in asked if name not in ADVISORY and before.get(name) != asked[name]):
                raise UserError(
                    f"{path} was written for {_spelt(name, before.get(name))}, and now {_spelt(name, asked[name])} "
                    f"is given. It has been {'run' if _has_begun(path) else 'edited'}, so it stays. Give the earlier "
                    "settings and make the change in that file, or choose another --output-dir."
                )
            before, has_data = asked, True
        if before == asked and has_data:
            log.info(f"Following {path}" + ", and no flag that would change the training" * (not file.asked))
            return file
    else:
        require(
            not (_has_begun(path) or (path.parent / run_files.RUN_RECORD).exists()),
            f"{path.parent} holds a run, but no {path.name}. Put that file back, or choose another --output-dir.",
        )
    require(has_data, "--dataset is required.")
    recipe = _recipe(request, cluster)
    file = RecipeFile.of(recipe, asked)
    _unwritten(request, file)  # so that a mistake leaves no file
    file.write(path)
    log.info(f"{recipe.budget}\nWrote {path}")
    return file


def _recipe(request: Request, cluster: Cluster) -> Recipe:
    recipes = Recipes(request, cluster)
    if not request.hours:
        return recipes.usual()
    tokens = 10**9
    for _ in range(2):  # the batch, and with it the speed, depends on the budget
        trial = RecipeFile.of(recipes.for_tokens(tokens, "", is_trial=True), {})
        stages = estimate_stages(_unwritten(request, trial), cluster, lambda _: "dataset" in request.given)
        hours = sum(24 * one.entry(one.best)["days"] for one in stages)
        tokens = int(sum(one.tokens for one in stages) * request.hours / hours)
    return recipes.for_tokens(
        tokens,
        f"The budget is {tokens:,} tokens, whose steps the planner estimates at {request.hours:g} hours.",
    )


def _unwritten(request: Request, file: RecipeFile) -> Stages:
    with tempfile.TemporaryDirectory() as folder:
        file.write(Path(folder, run_files.RECIPE))
        return _stages(request, replace(Given.in_file(Path(folder, run_files.RECIPE)), place=""))


def _stages(request: Request, file: Given) -> Stages:
    """Settings that do not change what is trained come from this launch. Those that judge are for the last stage."""
    known, given = all_settings(TrainConfig), request.given
    free = {name: value for name, value in given.items() if known[name].resume == "free"}
    flags = Given.in_mapping({name: value for name, value in free.items() if name not in JUDGING})
    stages = resolve_stages(file, flags)
    last = changed(stages.configs[-1], **{name: free[name] for name in JUDGING if name in free})
    models = [BASE, *stages.names[:-1]]
    for one in (one for one in last.watch.conditions if one.reference not in (None, *models)):
        raise UserError(
            f"--gate '{one.text}' compares with {one.reference}, which is no earlier stage. Use {' or '.join(models)}."
        )
    return replace(stages, configs=(*stages.configs[:-1], last))


def _plan(stages: list[StageEstimate]) -> str:
    notes = [f"Stage {one.name}: {one.report()['notes'][0]}" for one in stages if not one.best.fits()]
    return "\n".join(
        [stages_text(stages), "These are estimates, without the search and the verdict.", *notes]
    )


def _check_quietly(stages: Stages) -> None:
    """Refuses now, and not after the search, whatever a stage would refuse."""
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        dry = tuple(replace(config, dry_run=True) for config in stages.configs)
        run_stages(replace(stages, configs=dry), None, owns_process=True)
    finally:
        log.setLevel(level)


def _scale_rates(stages: Stages, path: Path) -> Given:
    """Writes the rates for this model's weights into the recipe, and returns the recipe's new content."""
    first, least = stages.configs[0], max(one.schedule.min_lr for one in stages.configs)
    with DistributedContext.join(first.watch.timeout_minutes) as processes:
        with processes.together():
            content = Given([])
            if processes.is_main:
                file, size = RecipeFile.read(path), weight_size(first.model.model)
                replace(file, text=with_scaled_rates(file.text, size, least)).write(path)
                push_changes()
                content = Given.in_file(path)
                log.info(f"The model's weights are of size {size:g}, and the rates are scaled to that.")
        return processes.gather(content)[0]


def _search(stages: Stages, path: Path) -> Given:
    """Writes the best RoPE into the recipe, and returns the recipe's new content."""
    # The user may have added stages, such as a short one on chats.
    first, longest = stages.configs[0], max(stages.configs, key=lambda one: one.data.seq_length)
    values: dict[str, Any] = flatten(longest) | {"model": first.model.model, "output_dir": stages.output_dir}
    config = SearchConfig(**{name: values[name] for name in all_settings(SearchConfig) if name in values})
    held_out = [verdict_data(one) for one in stages.configs if one.watch.verdict]
    with DistributedContext.join(config.timeout_minutes) as processes:

        def keep(best: dict[str, Any]) -> None:
            with processes.together():
                if processes.is_main:
                    RecipeFile.read(path).with_rope(best).write(path)

        processes.say(f"== Searching for a RoPE that reaches {config.seq_length:,} tokens")
        search_rope(config, longest.data, processes, keep, held_out)
        with processes.together():
            content = Given.in_file(path) if processes.is_main else Given([])
        return processes.gather(content)[0]


def _has_begun(recipe: Path) -> bool:
    return any(recipe.parent.glob(f"*/{run_files.RUN_RECORD}"))


def _spelt(name: str, value: Any) -> str:
    words = " ".join(map(str, value)) if isinstance(value, list) else value
    return f"no {flag(name)}" if value is None else f"{flag(name)} {words}"
