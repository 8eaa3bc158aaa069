from tests.processes import torchrun


def test_unpooled_ranks_and_a_half_life_across_ranks():
    torchrun(2, "-m", "tests.rank_options").succeeded()
