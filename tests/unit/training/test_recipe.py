import pytest

from taxastream.errors import UserError
from taxastream.training.recipe import load_recipe

VALID_RECIPE = "[[stages]]\nepochs = 1\n" + '[[members]]\nmodel = "resnet18"\nsize_px = 32\n' * 2


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected_message"),
    [
        ("size_px", "size", "members.0.size: not a known name"),
        ("epochs = 1", "", "give either epochs or steps"),
        ("[[stages]]", "[[stages", "not valid TOML"),
        ("[[stages]]", "format = 2\nlater = 1\n[[stages]]", "recipe.toml has format 2.*Upgrade"),
    ],
)
def test_an_invalid_recipe_is_reported_with_its_cause(tmp_path, old_text, new_text, expected_message):
    recipe_path = tmp_path / "recipe.toml"
    recipe_path.write_text(VALID_RECIPE.replace(old_text, new_text))

    with pytest.raises(UserError, match=expected_message):
        load_recipe(str(recipe_path))


@pytest.mark.parametrize("has_gpu", [False, True])
def test_the_default_recipe_has_a_deit_member_with_contextual_smoothing(has_gpu):
    members = load_recipe("default", has_gpu=has_gpu).members

    assert len(members) >= 3
    assert any(member.model.startswith("deit") and member.target == "contextual" for member in members)
    assert (members[0].size_px == 224) == has_gpu


def test_added_students_are_served_before_their_teachers():
    served_recipe = load_recipe("edeit").add_students().flatten_students()

    assert [member.size_px for member in served_recipe.members] == [128, 128, 224, 224, 224]
