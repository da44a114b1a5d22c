"""The scripts in `jobs`, each of which makes many checks in one launch."""

import pytest


def test_communicator_on_the_host(installed):
    installed.check("arrays.py", numpy=True)


def test_communicator_on_gpusim(installed):
    installed.check("device_arrays.py", numpy=True, gpus=2)


def test_communicator_when_things_go_wrong(installed):
    installed.check("interruptions.py", numpy=True)


def test_torch_backend(installed):
    installed.check("backend.py", torch=True, numpy=True)


@pytest.mark.parametrize("release", ["OXCCL_TEST_TORCH", "OXCCL_TEST_NEWER_TORCH"])
def test_torch_backend_serves_pytorchs_tools(installed, release):
    installed.check("like_gloo.py", torch=release, numpy=True)


def test_torch_backend_beside_cuda(installed):
    installed.check("beside_cuda.py", torch=True, numpy=True, gpus=2)
