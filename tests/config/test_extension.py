from hypothesis import given
from hypothesis import strategies as st

from launcher.config.extension import grid_from_jobs, grown
from launcher.config.overrides import cells_of
from launcher.targets import escaped, unescaped

VALUES = st.lists(st.integers(0, 4), min_size=1, unique=True)
GRIDS = st.dictionaries(
    st.sampled_from(["seed", "train.steps", "recipe.x"]), VALUES, min_size=1
).map(lambda axes: [[f"{key}={value}" for value in values] for key, values in axes.items()])


@given(GRIDS, st.booleans())
def test_grid_is_recovered_from_its_jobs(grid, one_was_resumed):
    jobs = cells_of(grid)
    jobs[0] += ["train.workers=1"] * (one_was_resumed and len(jobs) > 1)
    assert grid_from_jobs(jobs) == grid


@given(GRIDS, GRIDS)
def test_grown_grid_has_the_old_cells_and_the_new_values_and_grows_only_once(grid, added):
    jobs = cells_of(grid)
    larger, for_new_jobs = grown(grid, jobs, added, {})
    cells = list(map(set, cells_of(larger)))
    assert not for_new_jobs and all(set(job) in cells for job in jobs)
    assert all(any(set(new) <= cell for cell in cells) for new in cells_of(added))
    assert grown(larger, cells_of(larger), added, {}) == (larger, [])


def test_one_value_of_the_execution_is_for_new_jobs_unless_the_sweep_varies_its_key():
    grid = [["precision=32", "precision=16"]]
    larger, own = grown(grid, cells_of(grid), [["precision=bf16"], ["cluster=slurm"]], {})
    assert (larger, own) == ([[*grid[0], "precision=bf16"]], ["cluster=slurm"])


def test_split_is_swept_if_the_training_depends_on_it():
    grid, more = [["train.micro_batch_size=4"]], [["train.micro_batch_size=8"]]
    larger, _ = grown(grid, grid, more, {"train.allow_split_dependence": True})
    assert larger == [grid[0] + more[0]]


def test_trials_of_a_search_form_no_grid():
    assert grid_from_jobs([[f"a={n}", f"b={n}"] for n in range(3)]) is None


@given(st.text("\\${}a"))
def test_unescaping_undoes_escaping(text):
    assert unescaped(escaped({"key": [text]})) == {"key": [text]}
