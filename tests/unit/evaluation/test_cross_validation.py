from taxastream.core.workspace import Workspace
from taxastream.evaluation.cross_validation import cross_validate
from taxastream.models.registry import ModelRegistry
from taxastream.training.inputs import read_training_inputs


def test_each_distinct_image_is_scored_once_by_a_model_that_did_not_train_on_it(
    simulated_lake, synthetic_template, fake_backend, tmp_path
):
    inputs = read_training_inputs([simulated_lake / "val", simulated_lake / "val"])
    train_paths_per_fold = []

    def record_paths_and_return_synthetic_model(_fold_workspace, fold_inputs):
        train_paths_per_fold.append({example.path for example in fold_inputs.train})
        return ModelRegistry(Workspace.open(synthetic_template)).get_current_model("default")

    fold_scores = cross_validate(Workspace.open(tmp_path), inputs, 3, record_paths_and_return_synthetic_model)

    assert [fold.image_count for fold in fold_scores] == [
        *(60 - len(paths) for paths in train_paths_per_fold),
        60,
    ]
    assert not set.intersection(*train_paths_per_fold)
    assert fold_scores[-1].accuracy > 0.85
