"""One training run, from labelled images to a registered model version."""

import hashlib
import json
import math
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from taxastream.core.logging import logger
from taxastream.core.workspace import Workspace
from taxastream.errors import UserError
from taxastream.models.layout import ModelVersion
from taxastream.models.manifest import FIRST_TIER_MEMBER_COUNT
from taxastream.models.registry import ModelRegistry, generate_version
from taxastream.storage.repositories.annotations import read_audited_content_hashes
from taxastream.storage.repositories.taxon_changes import read_taxon_names
from taxastream.training.dataset import TrainingDataset, build_dataset
from taxastream.training.distillation import write_soft_targets
from taxastream.training.finalization import TrainingHistory, finalize_model
from taxastream.training.initial_weights import (
    InitialWeights,
    adapt_recipe_to_parent,
    fetch_initial_weights,
    inherit_parent_weights,
)
from taxastream.training.inputs import TrainingInputs
from taxastream.training.job import FitMembers, MemberJob, TrainedMember, join_training_sets
from taxastream.training.recipe import Member, Recipe
from taxastream.training.time_budget import (
    FinalizationPlan,
    FinalizationWorkload,
    compute_partial_deadline,
    plan_finalization,
)
from taxastream_taxonomy.lineages import Taxonomy

_MIN_TRAINING_S = 10
# Part of the run key, so that checkpoints of another layout are never resumed.
_RUN_FORMAT = 1
# With students: the teachers' share of the training time, and the soft targets' share of the rest.
_TEACHER_TIME_SHARE = 0.6
_SOFT_TARGET_TIME_SHARE = 0.3


def train_model(
    workspace: Workspace,
    model_name: str,
    inputs: TrainingInputs,
    recipe: Recipe,
    fit_members: FitMembers,
    *,
    deadline: float | None = None,
    finalization_plan: FinalizationPlan | None = None,
) -> ModelVersion:
    """Train and register a new version. A call with the same inputs and recipe resumes a killed run.

    Args:
        deadline: The Unix time by which the version should be registered.
        finalization_plan: By default, it is chosen to meet `deadline`.
    """
    if inputs.parent:
        recipe = adapt_recipe_to_parent(recipe, inputs.parent)
        inputs = replace(inputs, taxonomy=inputs.taxonomy or inputs.parent.manifest.taxonomy)
    run_directory = _prepare_run_directory(workspace, model_name, inputs, recipe)
    try:
        with FileLock(run_directory / ".lock", blocking=False):
            run = _TrainingRun(workspace, run_directory, inputs, fit_members, deadline)
            draft = run.train_draft(recipe, finalization_plan)
            model = ModelRegistry(workspace).register_model(draft, model_name)
    except Timeout as error:
        raise UserError(
            f"The same training is already running in {run_directory}. Wait for it to end."
        ) from error
    shutil.rmtree(run_directory)
    return model


@dataclass(frozen=True)
class _TrainingRun:
    workspace: Workspace
    directory: Path
    inputs: TrainingInputs
    fit_members: FitMembers
    deadline: float | None

    def train_draft(self, recipe: Recipe, plan: FinalizationPlan | None) -> ModelVersion:
        """Return a complete, unregistered version in the run directory."""
        if self.inputs.related and all(stage.data != "related" for stage in recipe.stages):
            raise UserError('The recipe has no stage with data = "related". Add one, or omit --related.')
        dataset, initial_weights = self._prepare_dataset_and_weights(recipe.flatten_students())
        recipe = _adapt_smoothing_to_taxonomy(recipe, dataset.taxonomy)
        served_recipe = recipe.flatten_students()
        train_image_count = len(join_training_sets(dataset.image_sets).rows)

        remaining_s = None if self.deadline is None else self.deadline - time.time()
        workload = FinalizationWorkload(
            members=served_recipe.members,
            view_durations_s=[weights.view_duration_s for weights in initial_weights],
            decode_duration_s=dataset.decode_duration_s,
            validation_image_count=len(dataset.image_sets["validation"].rows),
            train_image_count=len(dataset.image_sets["train"].rows),
        )
        plan = plan or plan_finalization(workload, remaining_s)
        if remaining_s is not None and remaining_s - plan.estimated_duration_s < _MIN_TRAINING_S:
            missing_s = _MIN_TRAINING_S + plan.estimated_duration_s - remaining_s
            raise UserError(
                f"--minutes is too short for {len(dataset.examples):,} images on this machine: reading "
                "and calibrating would leave no time to train. "
                f"Raise --minutes by at least {math.ceil(missing_s / 60)}."
            )
        training_deadline = None if self.deadline is None else self.deadline - plan.estimated_duration_s
        trained_members = self._fit_teachers_and_students(recipe, dataset, initial_weights, training_deadline)

        draft = self._create_draft(trained_members)
        epoch_counts = [round(member.seen_image_count / train_image_count, 2) for member in trained_members]
        logger.info(f"The members trained for {', '.join(map(str, epoch_counts))} epochs. Calibrating.")
        if self.deadline is not None and min(epoch_counts) < 1:
            logger.warning("A member trained for less than one epoch. Raise --minutes for a better model.")
        if not plan.should_compile:
            logger.info("To meet the time limit, the members will be compiled when they are first used.")
        origin = self.inputs.origin
        if not origin.recipe:
            origin = origin.model_copy(update={"recipe": served_recipe.model_dump(mode="json")})
        history = TrainingHistory(epoch_counts, origin, self.inputs.parent)
        finalize_model(self.workspace, draft, served_recipe, dataset, plan, history)
        return draft

    def _prepare_dataset_and_weights(
        self, served_recipe: Recipe
    ) -> tuple[TrainingDataset, list[InitialWeights]]:
        """Fetch pretrained weights first, to fail early. Inherited ones need the dataset's labels."""
        parent = self.inputs.parent
        initial_weights = [] if parent else fetch_initial_weights(served_recipe, self.directory)
        audited_hashes = read_audited_content_hashes(self.workspace)
        dataset = build_dataset(self.inputs, served_recipe, self.directory, audited_hashes)
        if parent:
            initial_weights = self._inherit_weights(parent, dataset.labels)
        return dataset, initial_weights

    def _inherit_weights(self, parent: ModelVersion, labels: Sequence[str]) -> list[InitialWeights]:
        """Match the parent's classes to `labels`, through renamed taxa and a reorganized library."""
        names = read_taxon_names(self.workspace)
        former_classes = self.inputs.origin.former_classes

        def rename_label(label: str) -> str:
            name = names.get_current_name(label)
            return former_classes.get(name, [name])[0]

        current_labels = [names.get_current_name(label) for label in labels]
        return inherit_parent_weights(parent, current_labels, self.directory, rename_label)

    def _fit_teachers_and_students(
        self,
        recipe: Recipe,
        dataset: TrainingDataset,
        initial_weights: Sequence[InitialWeights],
        training_deadline: float | None,
    ) -> list[TrainedMember]:
        """Train the recipe's members, then any students. Both lists of members have students first."""
        if not recipe.students:
            return self.fit_members(
                _build_jobs(recipe, dataset, initial_weights), self.directory, training_deadline
            )
        teacher_jobs = _build_jobs(recipe, dataset, initial_weights[FIRST_TIER_MEMBER_COUNT:])
        teacher_deadline = compute_partial_deadline(training_deadline, _TEACHER_TIME_SHARE)
        teachers = self.fit_members(teacher_jobs, self.directory, teacher_deadline)

        student_directory = self.directory / "students"
        student_directory.mkdir(exist_ok=True)
        soft_targets_path = student_directory / "lessons.npy"
        if not soft_targets_path.exists():
            soft_target_deadline = compute_partial_deadline(training_deadline, _SOFT_TARGET_TIME_SHARE)
            train_set = join_training_sets(dataset.image_sets)
            write_soft_targets(soft_targets_path, recipe.members, teachers, train_set, soft_target_deadline)
        student_weights = initial_weights[:FIRST_TIER_MEMBER_COUNT]
        student_jobs = _build_jobs(recipe.students, dataset, student_weights, soft_targets_path)
        return [*self.fit_members(student_jobs, student_directory, training_deadline), *teachers]

    def _create_draft(self, trained_members: Sequence[TrainedMember]) -> ModelVersion:
        """Create the directory of a new version, holding only the members' weights."""
        earlier_versions = [model.version for model in ModelRegistry(self.workspace).list_models()]
        draft = ModelVersion(self.directory / generate_version(earlier_versions))
        draft.path.mkdir()
        for index, member in enumerate(trained_members):
            shutil.copyfile(member.weights_path, draft.get_weights_path(index))
        return draft


def _prepare_run_directory(
    workspace: Workspace, model_name: str, inputs: TrainingInputs, recipe: Recipe
) -> Path:
    """Create or reuse the directory for these inputs and this recipe, and delete abandoned runs."""
    runs_directory = workspace.root / "runs"
    run_key = _compute_run_key(inputs, recipe)
    if inputs.parent or any(example.image_id for example in inputs.train):
        run_directory = runs_directory / f"{model_name}.retrain-{run_key}"
        # Once more labels arrive the key changes, so a run that was killed can never be resumed.
        for stale_directory in set(runs_directory.glob(f"{model_name}.retrain-*")) - {run_directory}:
            with suppress(Timeout), FileLock(stale_directory / ".lock", blocking=False):
                shutil.rmtree(stale_directory)
    else:
        run_directory = runs_directory / f"{model_name}-{run_key}"
    run_directory.mkdir(parents=True, exist_ok=True)
    return run_directory


def _compute_run_key(inputs: TrainingInputs, recipe: Recipe) -> str:
    """Hash all that determines a run's result. Changing the hashed text orphans users' checkpoints."""
    parent_text = f"ModelFolder(path={inputs.parent.path!r})" if inputs.parent else None
    digest = hashlib.sha256(
        f"{_RUN_FORMAT} {recipe.model_dump_json()} {inputs.footer_px} {parent_text}".encode()
    )
    if inputs.taxonomy:
        digest.update(json.dumps(inputs.taxonomy.lineages, sort_keys=True).encode())
    for set_index, examples in enumerate(
        (inputs.train, inputs.validation, inputs.related, inputs.pseudo_labelled)
    ):
        for example in examples:
            source_path = example.frame_path or example.path
            file_state = None
            if source_path.exists():
                file_status = source_path.stat()
                file_state = (file_status.st_size, file_status.st_mtime_ns)
            # The directory is left out, because a zip is extracted to a new one each time.
            digest.update(json.dumps([set_index, example.path.name, example.label, file_state]).encode())
    return digest.hexdigest()[:16]


def _adapt_smoothing_to_taxonomy(recipe: Recipe, taxonomy: Taxonomy) -> Recipe:
    """Replace contextual label smoothing with uniform smoothing if `taxonomy` gives no label any rank."""
    has_ranks = any(any(lineage) for lineage in taxonomy.lineages.values())
    has_contextual_member = any(member.target == "contextual" for member in recipe.flatten_students().members)
    if has_ranks or not has_contextual_member:
        return recipe
    logger.warning(
        "No taxonomy was given, so contextual label smoothing falls back to uniform smoothing, "
        "and counts cannot be rolled up to ranks. Give one with --taxonomy."
    )
    return recipe.map_members(_replace_contextual_target)


def _replace_contextual_target(member: Member) -> Member:
    return member.model_copy(update={"target": "uniform"}) if member.target == "contextual" else member


def _build_jobs(
    recipe: Recipe,
    dataset: TrainingDataset,
    initial_weights: Sequence[InitialWeights],
    soft_targets_path: Path | None = None,
) -> list[MemberJob]:
    return [
        MemberJob(
            recipe,
            index,
            dataset.image_sets,
            dataset.preprocessing,
            dataset.taxonomy,
            weights.path,
            soft_targets_path,
        )
        for index, weights in enumerate(initial_weights)
    ]
