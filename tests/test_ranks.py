from tests.processes import torchrun


def test_ddp_fsdp_and_tensor_parallelism(served):
    torchrun(2, "-m", "tests.ranks", served[1]).succeeded()
